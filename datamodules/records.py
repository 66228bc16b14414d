"""What every annotation reader returns."""

from dataclasses import dataclass, field
from pathlib import Path

SPLITS = ("train", "val", "test")
ALL = "all"  # for `evaluate`: every image, whatever its split


@dataclass(slots=True)
class ImageRecord:
    id: int | str  # COCO's number where there is one, else the image's name in the annotations
    path: Path  # the image, or the file that holds its ready features
    captions: list[str]  # as written
    split: str


@dataclass(slots=True)
class Dataset:
    images: list[ImageRecord]  # in the order of the annotations; every split has at least one
    notices: list[str] = field(default_factory=list)  # one line each, for the user
    ready_features: bool = False
