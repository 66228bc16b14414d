"""What the readers gather from a file, before its images are looked for."""

import math
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from captionrl.errors import UserError

MAX_CAPTION_CHARACTERS = 10_000
MAX_ANNOTATION_BYTES = 10**9

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# What pandas, databases and spreadsheets write for an empty cell.
_BLANKS = frozenset(("", "nan", "null", "none", "na", "n/a", "#n/a", "<na>"))
_COCO_NAME = re.compile(r"(?:COCO_[a-z]+20\d\d_)?(0\d{11})(?:\.\w+)?", re.IGNORECASE)


class NotAnnotationsError(UserError):
    """The file is of some other kind, so a search through a folder may pass over it."""


@dataclass(slots=True)
class Entry:
    id: int | str
    name: str  # the image's path as the file gives it, with forward slashes
    captions: list[str]
    split: str  # empty where the file gives none
    source: Path
    position: int  # of its first mention, counted in the file's own unit


@dataclass(slots=True)
class Annotations:
    format: str
    files: list[Path]
    entries: list[Entry]
    notices: list[str]


@dataclass(slots=True)
class Collector:
    """Gathers one file's captions by image, and checks each value as it comes."""

    path: Path
    unit: str  # what a position counts: "line", "entry"...
    entries: dict[str, Entry] = field(default_factory=dict)
    blank_positions: list[int] = field(default_factory=list)

    def error(self, position: int, cause: str) -> UserError:
        return UserError(f"{self.path}, {self.unit} {position}: {cause}")

    def add(
        self, position: int, image: object, captions: object, split: object = None, image_id: int | None = None
    ) -> None:
        name = self._name(position, image)
        entry = self.entries.get(name)
        if entry is None:
            entry = Entry(id_of(name) if image_id is None else image_id, name, [], "", self.path, position)
            self.entries[name] = entry
        if split is not None and not is_blank(split):
            self._set_split(position, entry, split)
        for caption in captions if isinstance(captions, list) else (captions,):
            if not isinstance(caption, str):
                if not is_blank(caption):
                    raise self.error(position, f"a caption must be text, not {quote(caption)}.")
                self.blank_positions.append(position)
            elif len(text := caption.strip()) < 5 and is_blank(text):
                self.blank_positions.append(position)
            elif len(text) > MAX_CAPTION_CHARACTERS:
                raise self.error(position, f"the caption is over the limit of {MAX_CAPTION_CHARACTERS:,} characters.")
            else:
                entry.captions.append(text.replace("\xa0", " "))

    def finish(self, format_name: str) -> Annotations:
        entries = list(self.entries.values())
        if not any(entry.captions for entry in entries):
            raise NotAnnotationsError(f"{self.path}: this file holds no captions.")
        unsplit = [entry for entry in entries if not entry.split]
        if 0 < len(unsplit) < len(entries):
            raise self.error(unsplit[0].position, f"{quote(unsplit[0].name)} has no split, though other images do.")
        notices = []
        if self.blank_positions:
            skipped = count(len(self.blank_positions), "empty caption")
            notices.append(f"Skipped {skipped} in {self.path.name}, first at {self.unit} {self.blank_positions[0]}.")
        return Annotations(format_name, [self.path], entries, notices)

    def _name(self, position: int, image: object) -> str:
        if is_blank(image):
            raise self.error(position, "the image's name is empty.")
        if not isinstance(image, str) and whole_number(image) is None:
            raise self.error(position, f"an image must be named by its file or id, not by {quote(image)}.")
        return normal_name(str(image))

    def _set_split(self, position: int, entry: Entry, written: object) -> None:
        split = SPLIT_WORDS.get(str(written).strip().lower())
        if split is None:
            raise self.error(position, f"the split is {quote(written)}; write train, val or test.")
        if entry.split not in ("", split):
            raise self.error(position, f"{quote(entry.name)} is in both the {entry.split} and the {split} split.")
        entry.split = split


def read_text(path: Path) -> str:
    """The file's text, with every kind of line ending as a newline."""
    try:
        if path.stat().st_size > MAX_ANNOTATION_BYTES:
            raise UserError(
                f"{path}: the file is over the limit of {MAX_ANNOTATION_BYTES // 10**9} GB for annotations."
            )
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from error
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}.") from error


def normal_name(written: str) -> str:
    name = written.strip().replace("\\", "/")
    if name.endswith(".0") and name[:-2].isdecimal():  # an id from a column of floats
        return name[:-2]
    return posixpath.normpath(name) if "./" in name or "//" in name else name


def id_of(name: str) -> int | str:
    coco = _COCO_NAME.fullmatch(name.rpartition("/")[2])
    if coco:
        return int(coco[1])
    number = whole_number(name)
    return number if number is not None and str(number) == name else name


def whole_number(value: object) -> int | None:
    """42 for `42`, `"42"` and `42.0`."""
    digits = str(value).strip().removesuffix(".0")
    return int(digits) if digits.isdecimal() and len(digits) < 19 else None


def stem_of(name: str) -> str:
    base = name.rpartition("/")[2]
    return base.rpartition(".")[0] or base


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return value.strip().lower() in _BLANKS
    return value is None or (isinstance(value, float) and math.isnan(value))


def quote(value: object) -> str:
    """A value from a user's file for a message: short, and with control characters escaped."""
    text = repr(value)
    return text if len(text) <= 120 else text[:117] + "..."


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first_few(names: Sequence[str]) -> str:
    shown = ", ".join(map(quote, names[:3]))
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3:,} more"
