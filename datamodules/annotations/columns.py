"""Which columns of a table, or keys of a JSON object, hold the image, its captions and its ids."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

# Best first: a table with `id` and `file_name` names its images by file.
_IMAGE_NAMES = (
    "filename", "imagefilename", "imagepath", "imgpath", "imagefile", "imgfile", "imagename", "imgname", "image", "img",
    "filepath", "file", "path", "photo", "picture", "images", "imageid", "imgid", "cocoid", "photoid", "name", "id",
)  # fmt: skip
_CAPTION_NAMES = (
    ("caption", "captiontext", "imagecaption"),
    ("text", "sentence", "description", "comment", "raw", "reference", "alttext"),
    ("report", "finding", "impression", "captionstr", "conversation", "messages"),
    ("title",),
)
_ID_NAMES = ("imageid", "imgid", "cocoid", "photoid")


@dataclass(frozen=True, slots=True)
class Columns:
    image: int
    captions: tuple[int, ...]
    image_id: int | None = None  # a second name for the image, which predictions may use


class AmbiguousColumnsError(ValueError):
    """More than one column could be meant. The reader adds the file and line."""


def plain_name(title: str) -> str:
    return re.sub(r"[\W_]+", "", title.lower())


def image_column(header: Sequence[str]) -> int | None:
    return _best(list(map(plain_name, header)), _IMAGE_NAMES)


def id_column(header: Sequence[str]) -> int | None:
    return _best(list(map(plain_name, header)), (*_ID_NAMES, "id"))


def find_columns(header: Sequence[str]) -> Columns | None:
    """The columns' indices, whatever their case and spacing, or None if this is no header."""
    names, image = list(map(plain_name, header)), image_column(header)
    if image is None:
        return None
    # caption_1, caption_2 and captions are of one kind. A log's `message` is not a chat's `messages`.
    kinds = [name if name == "messages" else name.rstrip("0123456789").removesuffix("s") for name in names]
    for synonyms in _CAPTION_NAMES:
        captions = tuple(index for index, kind in enumerate(kinds) if kind in synonyms)
        if len({kinds[index] for index in captions}) > 1:
            candidates = " and ".join(repr(header[index].strip()) for index in captions)
            raise AmbiguousColumnsError(
                f"{candidates} could each hold the captions. Rename the right one to 'caption'."
            )
        if captions:
            if names.count(names[image]) > 1:
                raise AmbiguousColumnsError(f"more than one column is named {header[image].strip()!r}.")
            image_id = _best(names, _ID_NAMES)
            return Columns(image, captions, None if image_id == image else image_id)
    return None


def _best(names: list[str], wanted: Sequence[str]) -> int | None:
    return next((names.index(name) for name in wanted if name in names), None)
