"""An entropy bonus and a KL penalty, as rewards for each sampled word.

With word rewards −log π(w) and log π₀(w) − log π(w), the policy gradient is that of the entropy of whole captions and
of −KL(π ‖ π₀). So neither needs more of the softmax than the sampled word's share.
"""

import torch
from torch import Tensor

from captionrl.decoding import Samples
from captionrl.features import Features
from captionrl.networks.decoders import Decoder
from lightning_modules.losses import returns_to_go
from lightning_modules.rl.settings import RlSettings


@torch.no_grad()
def regularise(
    samples: Samples, features: Features, frozen: Decoder | None, settings: RlSettings
) -> tuple[Tensor, dict[str, Tensor]]:
    """What to add to each word's advantage, (B, S, T), and curves."""
    word_rewards, curves = -settings.entropy * samples.log_probs, {}
    if settings.kl:
        assert frozen is not None
        log_ratios = samples.log_probs - frozen.score(features, samples.tokens)
        word_rewards, curves = word_rewards - settings.kl * log_ratios, {"rl/kl": log_ratios.sum(-1).mean()}
    return returns_to_go(word_rewards), curves
