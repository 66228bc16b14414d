"""Rewards from pretrained networks, which stay frozen."""

import torch
from torch import Tensor, nn

from captionrl.networks.embedding import EmbeddingNetwork
from captionrl.networks.reader import cosines
from captionrl.networks.sentence import SentenceNetwork, sentence_hinge
from captionrl.text.special import PAD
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
        self._embedded: tuple[Batch, Tensor] | None = None

    def forward(self, rollout: Rollout) -> Tensor:
        references = rollout.batch.all_references  # (images on all ranks, R, L)
        images = torch.arange(len(references), device=references.device)
        own = ((rollout.image + rollout.batch.share.start)[:, None] == images)[..., None]
        is_present = references[..., 0] != PAD
        similarity = cosines(self.network.embed_candidates(rollout.tokens), self._embed_references(rollout.batch))
        return -sentence_hinge(similarity, (own & is_present).flatten(1), (~own & is_present).flatten(1), self.margin)

    @torch.no_grad()
    def _embed_references(self, batch: Batch) -> Tensor:
        """A step scores the same batch several times."""
        if self._embedded is None or self._embedded[0] is not batch:
            self._embedded = batch, self.network.embed_references(batch.all_references.flatten(0, 1))
        return self._embedded[1]
