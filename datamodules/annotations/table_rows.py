"""From the cells under a table's header to images and captions, whether they came from text or a spreadsheet."""

import re
from collections.abc import Iterable

from captionrl.images.loading import is_image_name
from datamodules.annotations.captions import FLAGGED, flag_keys, is_blank, truth
from datamodules.annotations.columns import AmbiguousColumnsError, Columns, find_columns
from datamodules.annotations.entries import IMAGE_SUFFIX, Collector, quote
from datamodules.annotations.split_columns import row_splits
from datamodules.annotations.token_files import NumberedNames

HEADER_WITHIN_LINES = 50
_NAMES_A_FILE = re.compile(IMAGE_SUFFIX)


def columns_if_header(collector: Collector, number: int, cells: list[str]) -> Columns | None:
    """The collector keeps a header's titles."""
    try:
        columns = find_columns(cells)
    except AmbiguousColumnsError as error:
        raise collector.error(number, str(error)) from error
    if columns:
        collector.titles = tuple(title.strip() for title in cells)
    return columns


def add_rows(
    collector: Collector, numbered_rows: Iterable[tuple[int, list[str]]], header: list[str], columns: Columns
) -> None:
    """Each row has as many cells as the header."""
    image_title = header[columns.image].strip().lower()
    numbers, rows = [], []
    for number, cells in numbered_rows:
        if cells[columns.image].strip().lstrip("\ufeff").lower() != image_title:  # joined files repeat the header
            numbers.append(number)
            rows.append(cells)
    other_columns = {
        title.strip() if header.count(title) == 1 else f"{title.strip()} (column {index + 1})": [r[index] for r in rows]
        for index, title in enumerate(header)
        if index != columns.image and index not in columns.captions
    }
    names, flags = NumberedNames(collector), flag_keys(tuple(header))
    for number, cells, split in zip(numbers, rows, row_splits(collector, numbers, other_columns), strict=True):
        name = names.image(number, cells[columns.image].strip())
        alias = None if columns.image_id is None else cells[columns.image_id]
        is_flagged = bool(flags) and any(truth(cells[index]) for index in flags)
        for cell in [cells[index] for index in columns.captions if cells[index]] or [""]:
            collector.add(number, name, FLAGGED if is_flagged else cell, split, alias=alias)
    # If most rows name a file, any other row is a total, a footnote or the rest of a broken line.
    non_files = [entry for entry in collector.entries.values() if not _NAMES_A_FILE.search(entry.name)]
    if 0 < len(non_files) < len(collector.entries) / 2:
        raise collector.error(non_files[0].position, f"{quote(non_files[0].name)} is not the name of an image file.")


def is_comment(cells: list[str], columns: Columns) -> bool:
    """A row that starts with `#` may also be a caption that starts with a hashtag, or a spreadsheet's `#N/A`."""
    if not cells[0].startswith("#") or (is_blank(cells[0]) and len(cells) > 1):
        return False
    name = cells[columns.image].strip() if columns.image < len(cells) else ""
    return not (is_image_name(name) or name.isdecimal()) and (columns.image == 0 or not name)
