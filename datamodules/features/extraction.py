"""Filling the feature store with the images that it lacks."""

import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from captionrl.encoders import READY, EncoderSpec, make_encoder
from captionrl.errors import UserError
from captionrl.features import POOLED, levels_of_regions
from captionrl.runtime.progress import notice, readable_size, track
from datamodules.annotations.entries import count
from datamodules.features.store import VALUE, FeatureStore
from datamodules.records import ImageRecord
lazy from datamodules.features.ready_features import read_features

IMAGES_PER_WRITE = 128
SECONDS_PER_WRITE = 30  # a slow encoder would otherwise lose minutes of work when it is stopped

Extracted = tuple[str, dict[str, Tensor] | UserError]


@dataclass(frozen=True)
class RankShard:
    """The part of the work that falls to this process."""

    rank: int = 0
    ranks: int = 1


def extract(
    store: FeatureStore,
    spec: EncoderSpec,
    images: Mapping[str, ImageRecord],
    levels: Sequence[str],
    device: torch.device,
    share: RankShard,
) -> dict[str, str]:
    """Extract this process's share of `images`, by digest. Returns the reason for each one that cannot be read."""
    lacking = _lacking(store, images, levels)
    # The digest decides which rank extracts an image, so that this does not depend on the other ranks' progress.
    assigned = {digest: image for digest, image in lacking.items() if int(digest, 16) % share.ranks == share.rank}
    if not assigned:
        return {}
    spec, results = _features_of(spec, assigned, device)

    unreadable: dict[str, str] = {}
    pending: dict[str, dict[str, Tensor]] = {}
    announced, written_at = False, time.monotonic()
    for digest, result in track(results, "Extracting features", len(assigned), quiet=share.rank > 0):
        if isinstance(result, UserError):
            unreadable[digest] = str(result)
            continue
        # The pooled level takes very little space, and storing it saves a later recipe from running the backbone.
        # It is written first, so that even after a kill every image with the other levels has it too.
        pending[digest] = {level: result[level].half() for level in (POOLED, *levels)}
        if not all(vectors.isfinite().all() for vectors in pending[digest].values()):
            raise UserError(f"The features of {assigned[digest].path} are not finite numbers below 65,504.")
        if not announced:
            _check_space(store, pending[digest], len(lacking), announce=share.rank == 0)
            announced = True
        if len(pending) == IMAGES_PER_WRITE or time.monotonic() - written_at > SECONDS_PER_WRITE:
            store.append(spec, pending)
            pending, written_at = {}, time.monotonic()
    store.append(spec, pending)
    return unreadable


def space_needed(
    store: FeatureStore, spec: EncoderSpec, images: Mapping[str, ImageRecord], levels: Sequence[str]
) -> tuple[int, int]:
    """The images that `extract` would add, and their bytes, judged by the first readable one. Stores nothing."""
    if lacking := _lacking(store, images, levels):
        for _, result in _features_of(spec, lacking, torch.device("cpu"))[1]:
            if not isinstance(result, UserError):
                return len(lacking), len(lacking) * _bytes({level: result[level] for level in (POOLED, *levels)})
    return len(lacking), 0


def _lacking(store: FeatureStore, images: Mapping[str, ImageRecord], levels: Sequence[str]) -> dict[str, ImageRecord]:
    absent = {digest for level in levels for digest in store.lacking(level, images)}
    return {digest: image for digest, image in images.items() if digest in absent}


def _features_of(
    spec: EncoderSpec, images: Mapping[str, ImageRecord], device: torch.device
) -> tuple[EncoderSpec, Iterator[Extracted]]:
    """With the spec that the encoder has completed."""
    if spec.name == READY:
        return spec, _imported(images)
    encoder = make_encoder(spec).to(device)
    return encoder.spec, zip(images, encoder.encode([image.path for image in images.values()]), strict=True)


def _bytes(levels: Mapping[str, Tensor]) -> int:
    return sum(vectors.numel() for vectors in levels.values()) * VALUE.itemsize


def _imported(images: Mapping[str, ImageRecord]) -> Iterator[Extracted]:
    digests = {id(image): digest for digest, image in images.items()}
    for image, regions in read_features(list(images.values())):
        yield digests[id(image)], levels_of_regions(torch.tensor(regions))


def _check_space(store: FeatureStore, example: Mapping[str, Tensor], images: int, announce: bool) -> None:
    needed = images * _bytes(example)
    store.folder.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(store.folder).free
    size = f"The features of {count(images, 'image')} take {readable_size(needed)} in {store.folder}"
    if needed > free:
        raise UserError(
            f"{size}, where {readable_size(free)} is free. Lower grid_size, or set cache_dir to a larger disk."
        )
    if announce:
        notice(f"{size}.")
