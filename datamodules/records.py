"""What every annotation reader returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from captionrl.errors import UserError

SPLITS = ("train", "val", "test")
ALL = "all"  # for `evaluate`: every image, whatever its split


@dataclass(slots=True)
class ImageRecord:
    id: int | str  # COCO's number where there is one, else the image's name in the annotations
    path: Path  # the image, or the file that holds its ready features
    captions: list[str]  # as written
    split: str


@dataclass(slots=True)
class ImageFiles:
    """The image files, for a reward or a metric that needs the pixels and not only the features."""

    paths: list[Path]
    digests: list[str]  # of their contents
    cache_dir: Path

    def of(self, images: Sequence[int]) -> ImageFiles:
        return ImageFiles([self.paths[i] for i in images], [self.digests[i] for i in images], self.cache_dir)


def require_images(files: ImageFiles | None) -> ImageFiles:
    if files is None:
        raise UserError("CLIP's scores need the image files, and this data has only ready features.")
    return files


@dataclass(slots=True)
class Dataset:
    images: list[ImageRecord]  # in the order of the annotations; every split has at least one
    digests: list[str]  # of each image's file
    contents: list[str]  # equal for copies of one photo, whatever their names
    names: list[str]  # as the annotations have them
    given_splits: list[str]  # as the data has them; empty where it gives none
    annotation_files: list[Path]
    notices: list[str] = field(default_factory=list)  # one line each, for the user
    ready_features: bool = False
