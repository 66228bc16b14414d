"""Reading a results file, and finding the reference image of each of its captions."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from captionrl.errors import UserError
from datamodules.annotations.captions import have_plain_markers, without_markers, without_plain_markers
from datamodules.annotations.columns import image_column, plain_name
from datamodules.annotations.entries import (
    MARKED,
    MAX_CAPTION_CHARACTERS,
    Entry,
    change_notice,
    count,
    first_few,
    id_of,
    normal_name,
    quote,
    read_text,
    stem_of,
)
from datamodules.annotations.json_files import json_values
from datamodules.records import ImageRecord

_LAYOUT = 'Expected a JSON list like [{"image_id": 42, "caption": "a dog"}].'
# Best first: if an entry has a `prediction`, its `caption` or `text` is the human reference.
_CAPTION_KEYS = (
    re.compile(
        r"(pred|predicted|prediction|gen|generated|generation|hyp|hypothesis|candidate)(caption|text|report)?s?"
    ),
    re.compile(r"caption"),
    re.compile(r"(model)?(output|answer|response|result)(caption|text)?"),
    re.compile(r"captions|text|sentence|description|report"),
)


@dataclass
class Matched:
    captions: dict[int | str, str]  # by the id of their record
    notes: list[str]


def read_predictions(path: Path) -> list[tuple[str, str]]:
    """Each entry's image, as text, and its caption."""
    return _predictions(path, _entries(path))


def _entries(path: Path) -> list[Any]:
    """The objects of a JSON list or of JSON Lines, or one for each key of `{"dog.jpg": "a dog"}`."""
    try:
        values = [value for _, value in json_values(path, read_text(path))]
    except UserError as error:
        raise UserError(f"{error} {_LAYOUT}" if path.is_file() else str(error)) from error
    if not values:
        raise UserError(f"{path}: this is not valid JSON (the file is empty). {_LAYOUT}")
    entries = values if len(values) > 1 else values[0]
    if isinstance(entries, dict):
        entries = entries.get("predictions") or entries.get("results") or entries
    if isinstance(entries, dict) and image_column(list(entries)) is None:
        entries = [_keyed_entry(image, value) for image, value in entries.items()]
    elif isinstance(entries, dict) and "annotations" not in entries and "images" not in entries:
        entries = [entries]
    if not isinstance(entries, list) or not entries:
        raise UserError(f"{path}: found no list of predictions. {_LAYOUT}")
    return entries


def _keyed_entry(image: str, value: object) -> dict[str, object]:
    if isinstance(value, list) and len(value) == 1:  # as pycocoevalcap's scorers take them
        value = value[0]
    if isinstance(value, dict):
        return value if image_column(list(value)) is not None else {"image_id": image, **value}
    return {"image_id": image, "caption": value}


def _predictions(path: Path, entries: list[Any]) -> list[tuple[str, str]]:
    return [_prediction(entry, f"{path}, entry {number}") for number, entry in enumerate(entries, 1)]


def _keys_of(entry: dict[str, Any]) -> tuple[str | None, list[str]]:
    """Beside a `caption`, only text can be the prediction: a `pred` may be a score, and `candidates` a list."""
    non_text_keys = [key for key, value in entry.items() if not isinstance(value, str)] if "caption" in entry else ()
    return _keys(
        tuple(key for key in entry if key not in non_text_keys or not _CAPTION_KEYS[0].fullmatch(plain_name(key)))
    )


@lru_cache(maxsize=64)
def _keys(keys: tuple[str, ...]) -> tuple[str | None, list[str]]:
    """The key of the image, and the keys that could hold the caption."""
    index = image_column(keys)
    image = next((key for key in ("image_id", "image") if key in keys), None if index is None else keys[index])
    matches = ([key for key in keys if pattern.fullmatch(plain_name(key))] for pattern in _CAPTION_KEYS)
    return image, next(filter(None, matches), [])


def _prediction(entry: object, location: str) -> tuple[str, str]:
    image_key, caption_keys = _keys_of(entry) if isinstance(entry, dict) else (None, [])
    if not isinstance(entry, dict) or image_key is None or not caption_keys:
        raise UserError(f"{location}: found {quote(entry)}. {_LAYOUT}")
    if len(caption_keys) > 1:
        raise UserError(f"{location}: {first_few(caption_keys)} could each hold the prediction. Keep one of them.")
    image, caption = entry[image_key], entry[caption_keys[0]]
    if isinstance(image, float) and image.is_integer():  # as pandas may write it
        image = int(image)
    if type(image) not in (int, str):
        raise UserError(f"{location}: an image must be named by its id or file, not by {quote(image)}.")
    if isinstance(caption, list):
        raise UserError(f"{location}: found a list of captions, not one. Give the predictions before the references.")
    if not isinstance(caption, str):
        raise UserError(f"{location}: a caption must be text, not {quote(caption)}.")
    if len(caption) > MAX_CAPTION_CHARACTERS:
        raise UserError(f"{location}: the caption is over the limit of {MAX_CAPTION_CHARACTERS:,} characters.")
    return normal_name(str(image)), caption


def captions_by_id(path: Path, records: Sequence[ImageRecord]) -> dict[int | str, str]:
    """The captions in a results file by the id of their record. Unknown and repeated images are errors."""
    return match_predictions(path, ImageFinder(records)).captions


def match_predictions(path: Path, finder: ImageFinder, subset: bool = False) -> Matched:
    """`subset` leaves out the predictions for images that the references lack, unless that is all of them."""
    entries = _entries(path)
    captions: dict[int | str, str] = {}
    unknown, ambiguous, repeated = [], [], []
    for name, caption in _predictions(path, entries):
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
        f"not in the references, whose ids look like {quote(finder.example)}": [] if subset and captions else unknown,
        "whose name fits more than one reference": ambiguous,
        "with more than one prediction": list(dict.fromkeys(repeated)),
    }
    problems = [
        f"{count(len(names), 'image')} {fault}: {first_few(names)}." for fault, names in faults.items() if names
    ]
    if problems:
        subset_would_help = unknown and captions and not subset
        advice = " To score only the images that have references, add --subset." if subset_would_help else ""
        raise UserError(f"{path}: {' '.join(problems)}{advice}")

    notes = []
    if unknown:
        notes.append(f"Left out {count(len(unknown), 'prediction')} with no references: {first_few(unknown)}.")
    if "caption" in entries[0] and (key := _keys_of(entries[0])[1][0]) != "caption":
        notes.append(f"Scored {quote(key)} in {path.name}, and not its 'caption'.")
    return _without_markers(Matched(captions, notes), path)


def _without_markers(matched: Matched, path: Path) -> Matched:
    """Removes start and end markers from the predictions, as is done for the references."""
    written = matched.captions
    is_plain = len(written) > 1 and have_plain_markers(written.values())
    cleaned = {image: (without_plain_markers if is_plain else without_markers)(text) for image, text in written.items()}
    if changed := {image: text for image, text in cleaned.items() if text != written[image].strip()}:
        return Matched(written | changed, [*matched.notes, f"{change_notice(MARKED, len(changed))} in {path.name}."])
    return matched


class ImageFinder:
    """Finds an image by its id, or else by its file, from whichever folder the predictions were made in."""

    def __init__(self, records: Sequence[ImageRecord], entries: Sequence[Entry] = ()) -> None:
        """`entries` are those of the records, and add the ids that the annotations give beside file names."""
        self.example = records[0].id
        self.by_id = {str(record.id): record for record in records}
        self.by_alias: dict[str, list[ImageRecord]] = defaultdict(list)
        for entry in entries:
            if entry.alias:
                self.by_alias[entry.alias].append(self.by_id[str(entry.id)])
        self.by_file: dict[str, list[ImageRecord]] = defaultdict(list)
        for record in records:
            file = unicodedata.normalize("NFC", record.path.name)
            names = {file}
            if isinstance(record.id, str):  # beside numeric ids, a file's number could be another image's id
                names.add(stem_of(file))
            for name in names:
                self.by_file[name].append(record)

    def find(self, name: str) -> list[ImageRecord]:
        if record := self.by_id.get(name) or self.by_id.get(str(id_of(name))):
            return [record]
        parts = tuple(name.split("/"))
        found = self.by_file.get(unicodedata.normalize("NFC", parts[-1]), [])
        for depth in range(2, len(parts) + 1):
            if len(found) > 1:
                found = [record for record in found if record.path.parts[-depth:] == parts[-depth:]] or found
        # One image's id may be another's file name. Both are returned then, and the caller refuses to choose.
        return list({record.id: record for record in self.by_alias.get(name, []) + found}.values())
