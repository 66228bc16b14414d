"""Rewards from pretrained networks, which stay frozen."""

import torch
from torch import Tensor, nn

from captionrl.networks.embedding import EmbeddingNetwork
from captionrl.networks.reader import cosines, flatten_references
from captionrl.networks.sentence import SentenceNetwork, sentence_hinge
from datamodules.batch import Batch
from rewards.rollout import Rollout


class VisionLanguageReward(nn.Module):
    """MLPR's Eq. 3: the cosine of the caption and its image."""

    def __init__(self, network: EmbeddingNetwork) -> None:
        super().__init__()
        self.network, self.levels = network.requires_grad_(False).eval(), network.levels

    def forward(self, rollout: Rollout) -> Tensor:
        return self.network.similarity(rollout.features, rollout.word_ids).flatten()


class SentenceReward(nn.Module):
    """−L_sn (Wu et al. Eq. 22), against the hardest reference of another image in the batch.

    It is the mean over the image's references, so a sample and its baseline meet the same references and negatives.
    """

    def __init__(self, network: SentenceNetwork, margin: float = 0.2) -> None:
        super().__init__()
        self.network, self.margin = network.requires_grad_(False).eval(), margin
        self._embedded: tuple[Batch, Tensor, Tensor] | None = None

    def forward(self, rollout: Rollout) -> Tensor:
        references, reference_image = self._references(rollout.batch)
        own = (rollout.image + rollout.batch.share.start)[:, None] == reference_image
        return -sentence_hinge(
            cosines(self.network.embed_candidates(rollout.tokens), references), own, ~own, self.margin
        )

    @torch.no_grad()
    def _references(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """A step scores the same batch several times."""
        if self._embedded is None or self._embedded[0] is not batch:
            captions, image = flatten_references(batch.all_references)
            self._embedded = batch, self.network.embed_references(captions), image
        return self._embedded[1:]
