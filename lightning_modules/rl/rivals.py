"""The captions that samples are compared with."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from captionrl.decoding import DecodeSettings, decode
from captionrl.policies import Policy, Tokenizer
from captionrl.runtime.ranks import gather_objects
from datamodules.batch import Batch
from datamodules.datamodule import CaptionDataModule
from lightning_modules.captioning import CaptioningModule
from rewards.mix import RewardMix
from rewards.rollout import Rollout


class FrozenCaptions:
    """The starting model's greedy caption for each training image.

    All are decoded at the first request, in the data's order, so a resumed run gets the same ones. This is no
    Module, which keeps the frozen policy out of the optimiser and of checkpoints.
    """

    def __init__(self, policy: Policy | None, settings: DecodeSettings) -> None:
        self.policy, self.settings = policy, settings
        self.data: CaptionDataModule | None = None
        self.table: Tensor | None = None

    def __call__(self, batch: Batch) -> Tensor:
        if self.table is None:
            self.table = self._decode_all(batch.index.device)
        return self.table[batch.index]

    def _decode_all(self, device: torch.device) -> Tensor:
        policy = self.policy
        assert policy is not None and self.data is not None
        batches = (batch.to(device) for batch in self.data.in_order("train"))
        decoded = [(batch.index.cpu(), decode(policy, batch.features, self.settings).cpu()) for batch in batches]
        table = torch.full((len(self.data.data.images), self.settings.max_length or 0), policy.tokenizer.padding)
        for index, tokens in (pair for part in gather_objects(decoded) for pair in part):
            table[index, : tokens.shape[1]] = tokens
        return table.to(device)


@dataclass
class BatchRivals:
    """The `Rivals` of one batch."""

    module: CaptioningModule
    frozen_captions: FrozenCaptions
    rewards: RewardMix
    tokenizer: Tokenizer
    batch: Batch

    def without(self, rewards: Collection[str]) -> BatchRivals:
        return replace(self, rewards=self.rewards.without(rewards))

    def greedy(self) -> Tensor:
        return self._reward(lambda: self.module.caption(self.batch, self.frozen_captions.settings))

    def test_time(self) -> Tensor:
        return self._reward(lambda: self.module.caption(self.batch, self.module.decoding))

    def frozen(self) -> Tensor:
        return self._reward(lambda: self.frozen_captions(self.batch))

    def _reward(self, captions: Callable[[], Tensor]) -> Tensor:
        if not self.rewards.terms:  # a credit part is the baseline of every reward, so nothing needs decoding
            return torch.zeros(len(self.batch), 1, device=self.batch.index.device)
        return self.rewards(Rollout(captions()[:, None], self.batch, self.tokenizer)).total
