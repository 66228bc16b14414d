"""The captions that samples are compared with."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from captionrl.decoding import DecodeSettings, decode
from captionrl.networks.decoders import Decoder
from captionrl.runtime.ranks import gather_objects
from datamodules.batch import Batch
from datamodules.datamodule import CaptionDataModule
from lightning_modules.captioning import CaptioningModule
from rewards.mix import RewardMix
from rewards.rollout import Rollout


class FrozenCaptions:
    """The starting model's greedy caption for each training image.

    All are decoded at the first request, in the data's order, so a resumed run gets the same ones.
    """

    def __init__(self, decoder: Decoder | None, settings: DecodeSettings, data: CaptionDataModule) -> None:
        self.decoder, self.settings, self.data = decoder, settings, data
        self.table: Tensor | None = None

    def __call__(self, batch: Batch) -> Tensor:
        if self.table is None:
            self.table = self._decode_all(batch.index.device)
        return self.table[batch.index]

    def _decode_all(self, device: torch.device) -> Tensor:
        decoder = self.decoder
        assert decoder is not None
        batches = (batch.to(device) for batch in self.data.in_order("train"))
        mine = [(batch.index.cpu(), decode(decoder, batch.features, self.settings).cpu()) for batch in batches]
        table = torch.zeros(len(self.data.data.images), self.settings.max_length or 0, dtype=torch.long)
        for index, tokens in (pair for part in gather_objects(mine) for pair in part):
            table[index, : tokens.shape[1]] = tokens
        return table.to(device)


@dataclass
class BatchRivals:
    """`baselines.Rivals` for one batch."""

    module: CaptioningModule
    frozen_captions: FrozenCaptions
    rewards: RewardMix
    batch: Batch

    def greedy(self) -> Tensor:
        return self._reward(lambda: self.module.caption(self.batch, self.frozen_captions.settings))

    def test_time(self) -> Tensor:
        return self._reward(lambda: self.module.caption(self.batch, self.module.decoding))

    def frozen(self) -> Tensor:
        return self._reward(lambda: self.frozen_captions(self.batch))

    def _reward(self, captions: Callable[[], Tensor]) -> Tensor:
        if not self.rewards.terms:  # the sentence policy is the whole baseline, as at λ = 1
            return torch.zeros(len(self.batch), 1, device=self.batch.index.device)
        return self.rewards(Rollout(captions()[:, None], self.batch, self.module.checkpoint.vocabulary))
