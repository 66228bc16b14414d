"""CHAIR (Rohrbach et al. 2018): how often captions name an object that is not in the image. Lower is better."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path, PurePath
from typing import NamedTuple

from captionrl.errors import UserError
from captionrl.metrics.objects import ObjectWords, read_option_file

CHAIR = "chair"
CHAIR_NAMES = ("CHAIRs", "CHAIRi")
CHAIR_OPTIONS = ("words", "instances")


class Hallucinations(NamedTuple):
    in_caption: list[float]  # 1 for each caption that has any; their mean is CHAIRs
    share_of_mentions: float  # CHAIRi
    influences: list[float]  # of each image on that share, by the delta method


class Chair:
    """An object is in an image if a reference names it, or if the instance annotations have it."""

    name = CHAIR

    def __init__(self, words: str | None = None, instances: str | None = None) -> None:
        """`words` is a list of objects, and `instances` are COCO's instance annotations, joined by commas."""
        self.objects = ObjectWords(words)
        self.instance_files = [path.strip() for path in str(instances or "").split(",") if path.strip()]
        self.files = [*self.instance_files, *([str(words)] if words else [])]
        for path in self.instance_files:  # they are read later, which in training is an epoch away
            if not Path(path).expanduser().is_file():
                raise UserError(f"There is no file {path}, which was named as CHAIR's instance annotations.")

    def score(
        self, captions: Sequence[Sequence[str]], references: Sequence[Sequence[str]], ids: Sequence[int | str] | None
    ) -> Hallucinations:
        """The captions are tokenised, and the references raw."""
        present = list(map(self.objects.in_references, references))
        if self.instance_files:
            if ids is None:
                raise UserError("CHAIR needs the images' ids to find their instances. Pass image_ids.")
            present = [objects | self._annotated(image) for objects, image in zip(present, ids, strict=True)]
        is_absent = [
            [mention.name not in objects for mention in self.objects.mentions(words)]
            for words, objects in zip(captions, present, strict=True)
        ]
        total = max(1, sum(map(len, is_absent)))
        share = sum(map(sum, is_absent)) / total
        influences = [(sum(mentions) - share * len(mentions)) * len(captions) / total for mentions in is_absent]
        return Hallucinations([float(any(mentions)) for mentions in is_absent], share, influences)

    def _annotated(self, image: int | str) -> set[str]:
        for key in (str(image), PurePath(str(image)).name):
            if key in self._instances:
                return self._instances[key]
        raise UserError(f"The image {image} is not in {', '.join(self.instance_files)}. Name the file that has it too.")

    @cached_property
    def _instances(self) -> dict[str, set[str]]:
        """By id and by file name."""
        found: dict[str, set[str]] = {}
        for path in self.instance_files:
            try:
                document = json.loads(read_option_file(path), object_hook=_without_outline)
                names = {str(each["id"]): self.objects.of_category(each["name"]) for each in document["categories"]}
                for image in document["images"]:
                    objects = found.setdefault(str(image["id"]), set())
                    found[PurePath(image.get("file_name") or str(image["id"])).name] = objects
                for instance in document["annotations"]:
                    if name := names[str(instance["category_id"])]:
                        found[str(instance["image_id"])].add(name)
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise UserError(
                    f"{path} is not in the layout of COCO's instances_*.json, with images, annotations and categories."
                ) from error
            if not any(names.values()):
                raise UserError(
                    f"No category of {path} is among {self.objects.source}. Name a word list that has them."
                )
        return found


def _without_outline(entry: dict[str, object]) -> dict[str, object]:
    """Outlines are most of such a file."""
    entry.pop("segmentation", None)
    return entry
