"""What the readers gather from a file, before its images are looked for."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from captionrl.errors import UserError
from captionrl.images.loading import IMAGE_SUFFIXES
from datamodules.annotations.captions import (
    FLAGGED,
    UnclearCaptionsError,
    captions_in,
    have_plain_markers,
    is_blank,
    without_markers,
    without_plain_markers,
)

MAX_CAPTION_CHARACTERS = 10_000
MAX_ANNOTATION_BYTES = 10**9

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
IMAGE_SUFFIX = "(?i:" + "|".join(map(re.escape, IMAGE_SUFFIXES)) + ")"  # for use in patterns
_SPLIT_VALUES = SPLIT_WORDS | {
    word + gap + noun: split
    for word, split in SPLIT_WORDS.items()
    for gap in ("", " ", "_", "-")
    for noun in ("set", "split", "data")
}
_COCO_NAME = re.compile(r"(?:COCO_[a-z]+20\d\d_)?(0\d{11})(?:\.\w+)?", re.IGNORECASE)

# The kinds of notice, for `change_notice`.
EMPTY = "Skipped {number} empty caption{s}"
REJECTED = "Skipped {number} caption{s} that the data flags as unusable"
MARKED = "Removed start and end markers from {number} caption{s}"
SEVERAL_IMAGES = "Used only the first image of {number} row{s} with several"


class NotAnnotationsError(UserError):
    """The file holds something other than captions, so a search through a folder may skip it."""


@dataclass(slots=True)
class Entry:
    id: int | str
    name: str  # the image's path as the file gives it, with forward slashes
    captions: list[str]
    split: str  # empty where the file gives none
    source: Path
    position: int  # of its first mention, counted in the file's own unit
    alias: str = ""  # the file's own id for the image, where `id` is another
    packed: str = ""  # for an image inside `source`: the name that its file has once it is unpacked


@dataclass(slots=True)
class Annotations:
    format: str
    files: list[Path]
    entries: list[Entry]
    notices: list[str]
    sources: list[Path] = field(default_factory=list)  # `files`, and each image's own text file
    titles: tuple[str, ...] = ()  # one file's header, or the keys of its first row


@dataclass(slots=True)
class Collector:
    """Gathers one file's captions by image, and checks each value as it comes."""

    path: Path
    unit: str  # what a position counts: "line", "entry"...
    entries: dict[str, Entry] = field(default_factory=dict)
    titles: tuple[str, ...] = ()
    split_titles: list[str] = field(default_factory=list)  # the columns that gave the splits
    changes: dict[str, list[int]] = field(default_factory=dict)  # the positions for each kind of notice

    def error(self, position: int, cause: str) -> UserError:
        return UserError(f"{self.path}, {self.unit} {position}: {cause}")

    def add(
        self,
        position: int,
        image: object,
        captions: object,
        split: str = "",
        image_id: int | str | None = None,
        alias: object = None,
    ) -> None:
        """`captions` is any value that `captions_in` reads."""
        name = self._name(position, image)
        entry = self.entries.get(name)
        if entry is None:
            entry = Entry(id_of(name) if image_id is None else image_id, name, [], "", self.path, position)
            if alias is not None and alias != entry.id and not is_blank(alias):
                entry.alias = normal_name(str(alias))
            self.entries[name] = entry
        if split:
            if entry.split not in ("", split):
                raise self.error(position, f"{quote(name)} is in both the {entry.split} and the {split} split.")
            entry.split = split
        try:
            values = captions_in(captions)
        except UnclearCaptionsError as error:
            raise self.error(position, str(error)) from error
        for value in values:
            if text := self._caption(position, value):
                entry.captions.append(text)

    def finish(self, format_name: str) -> Annotations:
        entries = list(self.entries.values())
        if not any(entry.captions for entry in entries):
            raise NotAnnotationsError(f"{self.path}: this file holds no captions.")
        unsplit = [entry for entry in entries if not entry.split]
        if 0 < len(unsplit) < len(entries):
            where = f" in {quote(self.split_titles[0])}" if self.split_titles else ""
            cause = f"{quote(unsplit[0].name)} has no split{where}, though other images do."
            raise self.error(unsplit[0].position, cause)
        if positions := remove_plain_markers(entries):
            self.changes.setdefault(MARKED, []).extend(positions)
        notices = [
            f"{change_notice(kind, len(positions))} in {self.path.name}, first at {self.unit} {positions[0]}."
            for kind, positions in self.changes.items()
        ]
        return Annotations(format_name, [self.path], entries, notices, [self.path], self.titles)

    def _record_change(self, kind: str, position: int) -> None:
        self.changes.setdefault(kind, []).append(position)

    def _caption(self, position: int, value: object) -> str:
        """The caption to keep, or "" for none."""
        if not isinstance(value, str):
            if value is not FLAGGED and not is_blank(value):
                raise self.error(position, f"a caption must be text, not {quote(value)}.")
            self._record_change(REJECTED if value is FLAGGED else EMPTY, position)
            return ""
        written = value.strip()
        if len(written) > MAX_CAPTION_CHARACTERS:
            raise self.error(position, f"the caption is over the limit of {MAX_CAPTION_CHARACTERS:,} characters.")
        text = without_markers(written)
        if len(text) < 10 and is_blank(text):
            self._record_change(EMPTY, position)
            return ""
        if len(text) < len(written):
            self._record_change(MARKED, position)
        return text.replace("\xa0", " ")

    def _name(self, position: int, image: object) -> str:
        if isinstance(image, list) and image:  # the views of one study share a report, and a model sees one image
            if len(image) > 1:
                self._record_change(SEVERAL_IMAGES, position)
            image = image[0]
        if isinstance(image, dict):  # as Hugging Face's data sets and chat turns give a file
            image = image.get("path") or image.get("url") or image
        if is_blank(image):
            raise self.error(position, "the image's name is empty.")
        if not isinstance(image, str) and type(image) is not int and whole_number(image) is None:
            raise self.error(position, f"an image must be named by its file or id, not by {quote(image)}.")
        return normal_name(str(image))


def change_notice(kind: str, number: int) -> str:
    return kind.format(number=f"{number:,}", s="" if number == 1 else "s")


def remove_plain_markers(entries: Sequence[Entry]) -> list[int]:
    """Removes `start` and `end` if every caption has both. Returns the position of each changed caption."""
    if len(entries) < 2 or not have_plain_markers(caption for entry in entries for caption in entry.captions):
        return []
    for entry in entries:
        entry.captions = list(map(without_plain_markers, entry.captions))
    return [entry.position for entry in entries for _ in entry.captions]


def split_of(value: object) -> str:
    """`val` for `Validation` or `dev set`, and "" for what is no split's name."""
    return _SPLIT_VALUES.get(value.strip().lower(), "") if isinstance(value, str) else ""


def require_readable_size(path: Path) -> None:
    if path.stat().st_size > MAX_ANNOTATION_BYTES:
        raise UserError(f"{path}: the file is over the limit of {MAX_ANNOTATION_BYTES // 10**9} GB for annotations.")


def read_text(path: Path) -> str:
    """The file's text, with every kind of line ending as a newline."""
    try:
        require_readable_size(path)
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


def quote(value: object) -> str:
    """A value from a user's file for a message: short, and with control characters escaped."""
    text = repr(value)
    return text if len(text) <= 120 else text[:117] + "..."


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first_few(names: Sequence[str]) -> str:
    shown = ", ".join(map(quote, names[:3]))
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3:,} more"
