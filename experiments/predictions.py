"""Reading a results file, and finding the reference image of each of its captions."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from captionrl.errors import UserError
from datamodules.annotations.entries import (
    MAX_CAPTION_CHARACTERS,
    count,
    first_few,
    id_of,
    normal_name,
    quote,
    read_text,
    stem_of,
)
from datamodules.records import ImageRecord

_LAYOUT = 'Expected a JSON list like [{"image_id": 42, "caption": "a dog"}].'


def read_predictions(path: Path) -> list[tuple[str, str]]:
    """Each entry's image, as text, and its caption."""
    try:
        entries = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: this is not valid JSON ({error}). {_LAYOUT}") from error
    if not isinstance(entries, list) or not entries:
        raise UserError(f"{path}: found no list of predictions. {_LAYOUT}")
    return [_prediction(entry, f"{path}, entry {number}") for number, entry in enumerate(entries, 1)]


def _prediction(entry: object, place: str) -> tuple[str, str]:
    if not isinstance(entry, dict) or "caption" not in entry or not entry.keys() & {"image_id", "image"}:
        raise UserError(f"{place}: found {quote(entry)}. {_LAYOUT}")
    image, caption = entry.get("image_id", entry.get("image")), entry["caption"]
    if isinstance(image, float) and image.is_integer():  # as pandas may write it
        image = int(image)
    if type(image) not in (int, str):
        raise UserError(f"{place}: an image must be named by its id or file, not by {quote(image)}.")
    if isinstance(caption, list):
        raise UserError(f"{place}: found a list of captions, not one. Give the predictions before the references.")
    if not isinstance(caption, str):
        raise UserError(f"{place}: a caption must be text, not {quote(caption)}.")
    if len(caption) > MAX_CAPTION_CHARACTERS:
        raise UserError(f"{place}: the caption is over the limit of {MAX_CAPTION_CHARACTERS:,} characters.")
    return normal_name(str(image)), caption


def captions_by_id(path: Path, records: Sequence[ImageRecord]) -> dict[int | str, str]:
    """The captions in a results file by the id of their record. Unknown and repeated images are errors."""
    finder = _Finder(records)
    captions: dict[int | str, str] = {}
    unknown, ambiguous, repeated = [], [], []
    for name, caption in read_predictions(path):
        found = finder.find(name)
        if not found:
            unknown.append(name)
        elif len(found) > 1:
            ambiguous.append(name)
        elif found[0].id in captions:
            repeated.append(name)
        else:
            captions[found[0].id] = caption
    faults = {
        f"not in the references, whose ids look like {quote(records[0].id)}": unknown,
        "whose name fits more than one reference": ambiguous,
        "with more than one prediction": list(dict.fromkeys(repeated)),
    }
    problems = [
        f"{count(len(names), 'image')} {fault}: {first_few(names)}." for fault, names in faults.items() if names
    ]
    if problems:
        raise UserError(f"{path}: {' '.join(problems)}")
    return captions


class _Finder:
    """Finds an image by its id, or else by its file, from whichever folder the predictions were made in."""

    def __init__(self, records: Sequence[ImageRecord]) -> None:
        self.by_id = {str(record.id): record for record in records}
        self.by_file: dict[str, list[ImageRecord]] = defaultdict(list)
        for record in records:
            names = {record.path.name}
            if isinstance(record.id, str):  # beside numeric ids, a file's number could be another image's id
                names.add(stem_of(record.path.name))
            for name in names:
                self.by_file[name].append(record)

    def find(self, name: str) -> list[ImageRecord]:
        if record := self.by_id.get(name) or self.by_id.get(str(id_of(name))):
            return [record]
        parts = tuple(name.split("/"))
        found = self.by_file.get(parts[-1], [])
        for depth in range(2, len(parts) + 1):
            if len(found) > 1:
                found = [record for record in found if record.path.parts[-depth:] == parts[-depth:]] or found
        return found
