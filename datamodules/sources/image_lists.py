"""Lists of images without captions, such as COCO's `image_info_test2014.json`."""

import re
from pathlib import Path
from typing import Any

from captionrl.errors import UserError
from datamodules.annotations.columns import id_column, image_column
from datamodules.annotations.entries import Collector, Entry, count, first_few, quote, read_text
from datamodules.annotations.json_files import json_values
from datamodules.sources.locating import locate_images, search_roots

LIST_SUFFIXES = (".json", ".jsonl", ".txt")


def is_image_list(path: Path) -> bool:
    return path.suffix.lower() in LIST_SUFFIXES and path.is_file()


def listed_images(path: Path, folder: Path | None) -> dict[int | str, Path]:
    """Each image's file by its id. They are looked for below `folder`, or else where training would look."""
    entries = _entries(path.absolute())
    for root in [folder.absolute()] if folder else search_roots(path.absolute()):
        for entry in entries:
            entry.source = root / path.name if folder else entry.source
        if any(files := locate_images(entries, root)):
            break
    if missing := [entry.name for entry, file in zip(entries, files, strict=True) if not file]:
        raise UserError(
            f"{root}: found no file for {count(len(missing), 'image')}: {first_few(missing)}. "
            f"Name their folder after {path.name}."
        )
    return {entry.id: Path(file) for entry, file in zip(entries, files, strict=True) if file}


def results_name(path: Path) -> str:
    """As COCO's test server asks: `captions_test2014_NAME_results.json`."""
    return f"captions_{re.sub(r'^(image_info|captions)_', '', path.stem)}_captionrl_results.json"


def _entries(path: Path) -> list[Entry]:
    text, is_text = read_text(path), path.suffix.lower() == ".txt"
    collector = Collector(path, "line" if is_text else "image")
    rows: Any = text.split("\n") if is_text else [value for _, value in json_values(path, text)]
    if not is_text and len(rows) == 1:
        rows = rows[0].get("images", rows) if isinstance(rows[0], dict) else rows[0]
    for position, row in enumerate(rows if isinstance(rows, list) else (), 1):
        if isinstance(row, dict):
            if (column := image_column(list(row))) is None:
                raise collector.error(position, f"expected the key 'file_name', but found {quote(list(row))}.")
            values, id_index = list(row.values()), id_column(list(row))
            image_id = None if id_index is None else values[id_index]
            if not isinstance(image_id, int | str | None):
                raise collector.error(position, f"an id must be a whole number or text, not {quote(image_id)}.")
            collector.add(position, values[column], [], image_id=image_id)
        elif not (is_text and (not row.strip() or row.startswith("#"))):
            collector.add(position, row, [])
    entries = list(collector.entries.values())
    if not entries:
        raise UserError(f"{path}: this file lists no images.")
    first_with: dict[int | str, Entry] = {}
    for entry in entries:
        if first_with.setdefault(entry.id, entry) is not entry:
            raise collector.error(entry.position, f"two images have the id {quote(entry.id)}.")
    return entries
