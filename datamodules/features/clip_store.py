"""CLIP's scores for a data set's images. Images and references are embedded on first use, and kept on disk."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from captionrl.encoders import EncoderSpec
from captionrl.metrics.clip import PROMPT, Clip, ClipSpec, by_image, clip_score, ref_clip_score
from captionrl.runtime.files import file_digest, value_digest
from datamodules.features.store import FeatureStore
from datamodules.records import ImageFiles

_IN_USE: WeakValueDictionary[EncoderSpec, StoredClip] = WeakValueDictionary()


def stored_clip(spec: ClipSpec) -> StoredClip:
    """Two rewards on the same CLIP share its memory and its work."""
    identity = EncoderSpec(f"open_clip-{spec.model}", spec.weights, file_digest(spec.file) if spec.file else None)
    found = _IN_USE[identity] = _IN_USE.get(identity) or StoredClip(Clip(spec), identity)
    return found


class StoredClip:
    def __init__(self, clip: Clip, identity: EncoderSpec) -> None:
        self.clip, self.identity = clip, identity
        self._stores: dict[Path, FeatureStore] = {}
        self._latest: tuple[list[str], Tensor] | None = None

    def score(
        self, captions: list[str], files: ImageFiles, references: Sequence[Sequence[str]] | None, device: torch.device
    ) -> Tensor:
        """CLIPScore of equally many captions for each image, or RefCLIPScore if the images' references are given."""
        self.clip.to(device)
        if self._latest is None or self._latest[0] != captions:
            self._latest = captions, self.clip.embed_captions(captions)
        embedded, per_image = self._latest[1].to(device), len(captions) // len(files.paths)
        stored = partial(self._stored, files.cache_dir)
        images = stored("image", files.digests, files.paths, self.clip.embed_images).repeat_interleave(per_image, 0)
        if references is None:
            return clip_score(embedded, images)
        texts = list(chain.from_iterable(references))
        flat = stored("text", [value_digest(PROMPT + text) for text in texts], texts, self.clip.embed_captions)
        return ref_clip_score(embedded, images, by_image(flat, references).repeat_interleave(per_image, 0))

    def _stored(
        self, cache_dir: Path, level: str, digests: list[str], items: Sequence[Any], embed: Callable[[Any], Tensor]
    ) -> Tensor:
        """Always read back from the store, so that a score is the same with a cold cache and a warm one."""
        store = self._stores.setdefault(cache_dir, FeatureStore.for_encoder(cache_dir, self.identity))
        if lacking := store.lacking(level, dict(zip(digests, items, strict=True))):
            vectors = zip(lacking, embed(list(lacking.values())), strict=True)
            store.append(self.identity, {digest: {level: vector[None]} for digest, vector in vectors})
        read = store.reader(level, dict(enumerate(digests))).read(range(len(digests)))
        return F.normalize(read.vectors[:, 0].to(self.clip.device, torch.float32))
