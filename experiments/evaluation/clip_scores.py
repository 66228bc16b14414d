"""The metrics of `evaluate` and `score` that look at the images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean

import torch

from captionrl.captioner import pick_device
from captionrl.errors import UserError
from captionrl.metrics.clip import ClipSpec
from captionrl.metrics.scores import IMAGE_METRICS, Scores
from captionrl.runtime.progress import track
from captionrl.runtime.ranks import gather_objects
from datamodules.annotations.entries import Entry, count, first_few
from datamodules.features.clip_store import StoredClip, stored_clip
from datamodules.features.extraction import RankShard
from datamodules.records import ImageFiles, require_images
from datamodules.sources.dataset import DEFAULT_CACHE_DIR
from datamodules.sources.digests import content_digests
from datamodules.sources.locating import locate_images, search_roots

IMAGES_AT_ONCE = 128


@dataclass
class ClipScorer:
    metrics: Sequence[str]  # out of IMAGE_METRICS
    device: torch.device = field(default_factory=lambda: pick_device(None))
    share: RankShard = field(default_factory=RankShard)
    model: str | None = None
    weights: str | None = None

    @cached_property
    def clip(self) -> StoredClip:
        return stored_clip(ClipSpec.named(self.model, self.weights))

    def score(
        self, captions: Sequence[str], references: Sequence[Sequence[str]], find_files: Callable[[], ImageFiles | None]
    ) -> Scores:
        """The ranks share the work. If it cannot be done, a note says why."""
        names = [IMAGE_METRICS[metric] for metric in self.metrics]
        values, failure = {}, None
        try:
            values = self._score_share(captions, references, require_images(find_files()))
        except UserError as error:
            failure = str(error)
        if failure := next(filter(None, gather_objects(failure)), None):
            return Scores(notes=[f"{name} was left out: {failure}" for name in names])
        values = {key: value for part in gather_objects(values) for key, value in part.items()}
        per_image = {name: [values[name, image] for image in range(len(captions))] for name in names}
        return Scores({name: fmean(image_scores) for name, image_scores in per_image.items()}, per_image)

    def _score_share(
        self, captions: Sequence[str], references: Sequence[Sequence[str]], files: ImageFiles
    ) -> dict[tuple[str, int], float]:
        values = {}
        starts = range(0, len(captions), IMAGES_AT_ONCE)[self.share.rank :: self.share.ranks]
        for start in track(starts, "Scoring with CLIP", len(starts), quiet=self.share.rank > 0 or len(starts) < 2):
            batch = range(start, min(start + IMAGES_AT_ONCE, len(captions)))
            for metric in self.metrics:
                batch_references = [references[image] for image in batch] if metric == "refclipscore" else None
                scores = self.clip.score(
                    [captions[image] for image in batch], files.of(batch), batch_references, self.device
                ).tolist()
                values.update({(IMAGE_METRICS[metric], image): scores[image - start] for image in batch})
        return values


def find_image_files(references: Path, entries: list[Entry]) -> ImageFiles:
    """The files of these entries out of `references`. The other images need not be there."""
    for root in search_roots(references.absolute()):
        if any(found := locate_images(entries, root)):
            break
    if missing := [entry.name for entry, path in zip(entries, found, strict=True) if not path]:
        raise UserError(f"found no file in {root} for {count(len(missing), 'image')}: {first_few(missing)}.")
    paths, cache_dir = [Path(path) for path in found if path], Path(DEFAULT_CACHE_DIR).expanduser()
    return ImageFiles(paths, content_digests(paths, cache_dir), cache_dir)
