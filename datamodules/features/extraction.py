"""Filling the feature store with the images that it lacks."""

import shutil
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
    absent = {digest for level in levels for digest in store.lacking(level, images)}
    lacking = {digest: image for digest, image in images.items() if digest in absent}
    # The digest decides which rank extracts an image, so that this does not depend on the other ranks' progress.
    assigned = {digest: image for digest, image in lacking.items() if int(digest, 16) % share.ranks == share.rank}
    if not assigned:
        return {}
    if spec.name == READY:
        results = _imported(assigned)
    else:
        encoder = make_encoder(spec).to(device)
        spec, results = (
            encoder.spec,
            zip(assigned, encoder.encode([image.path for image in assigned.values()]), strict=True),
        )

    unreadable: dict[str, str] = {}
    pending: dict[str, dict[str, Tensor]] = {}
    announced = False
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
        if len(pending) == IMAGES_PER_WRITE:
            store.append(spec, pending)
            pending = {}
    store.append(spec, pending)
    return unreadable


def _imported(images: Mapping[str, ImageRecord]) -> Iterator[Extracted]:
    digests = {id(image): digest for digest, image in images.items()}
    for image, regions in read_features(list(images.values())):
        yield digests[id(image)], levels_of_regions(torch.tensor(regions))


def _check_space(store: FeatureStore, example: Mapping[str, Tensor], images: int, announce: bool) -> None:
    needed = images * sum(vectors.numel() for vectors in example.values()) * VALUE.itemsize
    store.folder.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(store.folder).free
    size = f"The features of {count(images, 'image')} take {readable_size(needed)} in {store.folder}"
    if needed > free:
        raise UserError(
            f"{size}, where {readable_size(free)} is free. Lower grid_size, or set cache_dir to a larger disk."
        )
    if announce:
        notice(f"{size}.")
