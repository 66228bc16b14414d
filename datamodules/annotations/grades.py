"""Flickr8k's expert grades: how well a caption of one image describes another, from 1 to 4."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from captionrl.errors import UserError
from datamodules.records import ImageRecord

GRADES_FILE = "ExpertAnnotations.txt"


class Graded(NamedTuple):
    image: int  # an index into the data set's images, as `source` is
    source: int  # the image that the caption was written for
    number: int  # which of that image's captions
    grades: list[int]


def read_grades(folder: Path, images: Sequence[ImageRecord]) -> list[Graded]:
    """The graded pairs. As is usual, a caption that is one of the image's own references is left out."""
    path = next((path for path in sorted(folder.rglob(GRADES_FILE)) if "__MACOSX" not in path.parts), None)
    if path is None:
        raise UserError(f"There is no {GRADES_FILE} in {folder}. Set data to Flickr8k's folder, or data=flickr8k.")
    image_index = {PurePosixPath(str(image.id)).name: number for number, image in enumerate(images)}
    pairs = []
    for line_number, line in enumerate(path.read_text("utf-8-sig", errors="replace").splitlines(), 1):
        if not line.strip():
            continue
        try:
            image, caption, first_grade, *more_grades = line.split()
            source, _, number = caption.partition("#")
            pair = Graded(
                image_index[image],
                image_index[source],
                int(number),
                [int(grade) for grade in (first_grade, *more_grades)],
            )
            if not 0 <= pair.number < len(images[pair.source].captions):
                raise KeyError(caption)
        except KeyError as error:
            raise UserError(f"{path}, line {line_number}: the data has no {error.args[0]}.") from error
        except ValueError as error:
            raise UserError(f"{path}, line {line_number}: expected an image, IMAGE#NUMBER and grades.") from error
        if pair.image != pair.source:
            pairs.append(pair)
    if not pairs:
        raise UserError(f"{path} grades no caption of another image.")
    return pairs
