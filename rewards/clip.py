"""CLIPScore and RefCLIPScore as rewards."""

import torch
from torch import Tensor

from captionrl.metrics.clip import ClipSpec
from datamodules.features.clip_store import stored_clip
from datamodules.records import require_images
from rewards.rollout import Rollout


class ClipReward:
    def __init__(self, spec: ClipSpec, with_references: bool) -> None:
        self.clip, self.with_references = stored_clip(spec), with_references

    def __call__(self, rollout: Rollout) -> Tensor:
        batch, device = rollout.batch, rollout.policy_tokens.device
        with torch.autocast(device.type, enabled=False):  # bf16 autocast cannot stack the store's float16
            references = batch.texts if self.with_references else None
            return self.clip.score(rollout.captions, require_images(batch.files), references, device)
