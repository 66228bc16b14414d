"""Every loss, as a pure function. B is images, S samples per image and T tokens."""

import torch
from torch import Tensor

from rewards.credit.ren_weights import draw_log_density


def policy_loss(log_probs: Tensor, advantage: Tensor) -> Tensor:
    """−Σ_t sg(A_t)·log π(w_t), averaged over captions. Padding has log π = 0."""
    return -(advantage.detach() * log_probs).sum(-1).mean()


def returns_to_go(word_rewards: Tensor) -> Tensor:
    """Each word's advantage for (B, S, T) rewards that arrive word by word.

    A word answers for its own reward and the later ones, against the same sum in the image's other samples.
    """
    to_go, samples = word_rewards.flip(-1).cumsum(-1).flip(-1), word_rewards.shape[1]
    return to_go - (to_go.sum(1, keepdim=True) - to_go) / max(1, samples - 1)


def ranking_loss(similarity: Tensor, image: Tensor, margin: float) -> Tensor:
    """MLPR's Eq. 4 on (B, N) similarities of images and captions, where caption n describes `image[n]`.

    Each pair's hinges are summed over the other images and over their captions; pairs are averaged.
    """
    slack = margin - similarity.gather(0, image[None])[0]  # (N,)
    other_image = torch.arange(len(similarity), device=image.device)[:, None] != image  # (B, N)
    wrong_images = (slack + similarity).relu() * other_image
    wrong_captions = (slack[:, None] + similarity[image]).relu() * other_image[image]
    return (wrong_images.sum() + wrong_captions.sum()) / len(image)


def sentence_errors(advantage: Tensor, vision_language: Tensor, confidence: Tensor, weight: float) -> Tensor:
    """MLPR's δ_t = r − λ·c_t − (1 − λ)·b′ for t = 0…T, as (B, S, T + 1).

    `advantage` is the other terms' part, (1 − λ)·(r_ll − b′), and `weight` is λ.
    """
    return advantage[..., None] + weight * (vision_language[..., None] - confidence)


def sentence_policy_loss(errors: Tensor, confidence: Tensor, mask: Tensor, weight: float) -> Tensor:
    """mean_t δ_t² / 2λ, whose gradient is Eq. 8's. At λ = 0, δ does not hold c, which then learns r_ll − b′."""
    if weight == 0:
        return mean_over_prefixes((errors - confidence).square(), mask) / 2
    return mean_over_prefixes(errors.square(), mask) / (2 * weight)


def guidance_loss(vision_language: Tensor, confidence: Tensor, mask: Tensor) -> Tensor:
    """MLPR's Eq. 6: mean_t (sg(r_vl) − c_t)²."""
    return mean_over_prefixes((vision_language.detach()[..., None] - confidence).square(), mask)


def mean_over_prefixes(values: Tensor, mask: Tensor) -> Tensor:
    return ((values * mask).sum(-1) / mask.sum(-1)).mean()


def ren_loss(means: Tensor, draws: Tensor, mask: Tensor, gain: Tensor, gamma: float) -> Tensor:
    """Wu et al.'s Eq. 18: −γ·(R⁺ − b)·Σ_t log N(z_t; μ_t, σ²), where `gain` is R⁺ − b, as (B, 1)."""
    return policy_loss(draw_log_density(draws, means) * mask, gamma * gain[..., None])
