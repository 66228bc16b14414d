"""MLPR's sentence policy as a credit part: a learnt baseline for each token, and the losses that train it.

Where it departs from the paper (docs/methods/mlpr.md gives the reasons in full):
- Eq. 7 is a product that a zero guidance term would minimise, so the loss follows the gradients of Eq. 8.
- Eq. 8 prints c_t in word t's baseline. That depends on the word and biases the gradient, so here it is c_{t−1}.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from captionrl.networks.embedding import EmbeddingNetwork
from lightning_modules.rl.credit_settings import SentencePolicySettings
from rewards.credit.base import Credit, CreditPart, mean_over_tokens
from rewards.mix import Rewards
from rewards.rollout import Rollout


class SentencePolicyCredit(CreditPart):
    """The baseline of the vision-language reward. It must be the first part, so that it gets even advantages."""

    def __init__(self, network: EmbeddingNetwork, settings: SentencePolicySettings, reward_name: str | None) -> None:
        self.network, self.settings, self.reward_name = network, settings, reward_name
        self.rewards_with_own_baseline = (reward_name,) if reward_name else ()

    def __call__(self, rollout: Rollout, rewards: Rewards, advantages: Tensor) -> Credit:
        advantage, name = advantages[..., 0], self.reward_name  # (B, S): that of the other rewards
        weight = rewards.weights[name] if name else 0.0  # λ
        vision_language = rewards.terms[name] if name else torch.zeros_like(advantage)
        tokens = rollout.tokenizer.reader_ids(rollout.policy_tokens)
        confidence = self.network.prefix_similarity(rollout.features, tokens)  # c_0 to c_T, (B, S, T + 1)
        prefixes = F.pad(rollout.mask, (1, 0), value=True)
        deltas = sentence_errors(advantage, vision_language, confidence, weight)

        losses = {"sentence-policy": sentence_policy_loss(deltas, confidence, prefixes, weight)}
        if self.settings.guidance:
            losses["guidance"] = self.settings.guidance * guidance_loss(vision_language, confidence, prefixes)
        # Token t gets δ_{t−1}, which does not depend on it.
        per_token = (deltas[..., 1:] if self.settings.printed else deltas[..., :-1]).detach()
        return Credit(per_token, losses, {"rl/advantage": mean_over_tokens(per_token, rollout.mask)})

    def parameter_groups(self) -> Iterator[dict[str, Any]]:
        own_rate = {} if self.settings.lr is None else {"lr": self.settings.lr}
        yield {"params": list(self.network.parameters()), **own_rate}


def sentence_errors(advantage: Tensor, vision_language: Tensor, confidence: Tensor, weight: float) -> Tensor:
    """MLPR's δ_t = r − λ·c_t − (1 − λ)·b′ for t = 0…T, as (B, S, T + 1).

    `advantage` is the other terms' part, (1 − λ)·(r_ll − b′), and `weight` is λ.
    """
    return advantage[..., None] + weight * (vision_language[..., None] - confidence)


def sentence_policy_loss(deltas: Tensor, confidence: Tensor, mask: Tensor, weight: float) -> Tensor:
    """mean_t δ_t² / 2λ, whose gradient is Eq. 8's. At λ = 0, δ does not hold c, which then learns r_ll − b′."""
    if weight == 0:
        return mean_over_tokens((deltas - confidence).square(), mask) / 2
    return mean_over_tokens(deltas.square(), mask) / (2 * weight)


def guidance_loss(vision_language: Tensor, confidence: Tensor, mask: Tensor) -> Tensor:
    """MLPR's Eq. 6: mean_t (sg(r_vl) − c_t)²."""
    return mean_over_tokens((vision_language.detach()[..., None] - confidence).square(), mask)
