"""An entropy bonus and a KL penalty, as rewards for each sampled word.

With word rewards −log π(w) and log π₀(w) − log π(w), the policy gradient is that of the entropy of whole captions and
of −KL(π ‖ π₀). So neither needs more of the softmax than the sampled word's share.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from captionrl.policies import Distribution, Policy
from rewards.credit.base import Credit, CreditPart
from rewards.credit.word_rewards import returns_to_go
from rewards.mix import Rewards
from rewards.rollout import Rollout


@dataclass
class Regularisers(CreditPart):
    entropy: float
    kl: float
    frozen: Policy | None  # π₀, which only the KL penalty needs
    sampling: Distribution  # both policies are taken under it

    @torch.no_grad()
    def __call__(self, rollout: Rollout, rewards: Rewards, advantages: Tensor) -> Credit:
        assert rollout.log_probs is not None
        token_rewards, curves = -self.entropy * rollout.log_probs, {}
        if self.kl:
            assert self.frozen is not None
            at_start = self.frozen.score(rollout.features, rollout.policy_tokens, self.sampling)
            log_ratios = rollout.log_probs - at_start
            token_rewards, curves = token_rewards - self.kl * log_ratios, {"rl/kl": log_ratios.sum(-1).mean()}
        return Credit(advantages + returns_to_go(token_rewards), curves=curves)
