"""Credit for rewards that arrive word by word: a token answers only for what comes after it was chosen."""

import torch.nn.functional as F
from torch import Tensor

from rewards.credit.base import Credit, CreditPart
from rewards.mix import Rewards
from rewards.rollout import Rollout


class WordRewardCredit(CreditPart):
    """Adds the rewards of a token's own word and of the later words, against those in the image's other samples."""

    def __call__(self, rollout: Rollout, rewards: Rewards, advantages: Tensor) -> Credit:
        if rewards.per_word is None:
            return Credit(advantages)
        earned_before = F.pad(rewards.per_word.cumsum(-1), (1, 0)).gather(-1, rollout.words_before)
        return Credit(advantages + minus_other_samples(rewards.per_word.sum(-1, keepdim=True) - earned_before))


def returns_to_go(token_rewards: Tensor) -> Tensor:
    """The advantages for (B, S, T) rewards: a token's own reward and the later ones, against the other samples'."""
    return minus_other_samples(token_rewards.flip(-1).cumsum(-1).flip(-1))


def minus_other_samples(values: Tensor) -> Tensor:
    """(B, S, T) values, less the mean of the image's other samples at the same position."""
    return values - (values.sum(1, keepdim=True) - values) / max(1, values.shape[1] - 1)
