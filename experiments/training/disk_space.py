"""The disk space that stages' features will take, for `--plan`."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from captionrl.runtime.progress import readable_size
from datamodules.annotations.entries import count
from datamodules.features.extraction import space_needed
from datamodules.prepared import PreparedData
from datamodules.records import SPLITS, ImageRecord
from experiments.config.plan import Stage
from experiments.training.builder import levels_needed


class Extraction(NamedTuple):
    store: str
    images: int
    bytes: int

    def __str__(self) -> str:
        return f"Features left to extract: {count(self.images, 'image')}, {readable_size(self.bytes)}, in {self.store}"


def extractions(stages: Iterable[Stage], data_of: Callable[[Stage], PreparedData]) -> list[Extraction]:
    """One for each feature store that lacks something. It loads the encoder, to measure one image's features."""
    wanted: dict[Path, tuple[PreparedData, dict[str, ImageRecord], set[str]]] = {}
    for stage in stages:
        data = data_of(stage)
        _, images, levels = wanted.setdefault(data.store.folder, (data, {}, set()))
        images |= {data.digests[i]: data.images[i] for split in SPLITS for i in data.split(split)}
        levels.update(levels_needed(stage))
    needs = (
        Extraction(str(folder), *space_needed(data.store, data.encoder, images, sorted(levels)))
        for folder, (data, images, levels) in wanted.items()
    )
    return [need for need in needs if need.images]
