"""A user's function or class as a credit part."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from captionrl.errors import UserError
from captionrl.runtime.plugins.parts import blamed, make_part, part_name
from rewards.credit.base import Credit, CreditPart
from rewards.mix import Rewards
from rewards.rollout import Rollout

EVEN = "even"


class UserCredit(CreditPart):
    """It takes the rollout, the rewards and the advantages, and returns new advantages or a `Credit`."""

    def __init__(self, use: str, options: Mapping[str, Any]) -> None:
        self.name, self.function = part_name(use), make_part("credit", use, {}, options)

    def __call__(self, rollout: Rollout, rewards: Rewards, advantages: Tensor) -> Credit:
        with blamed(f"The credit '{self.name}'"):
            result = self.function(rollout, rewards, advantages.clone())  # an expanded tensor cannot be written to
        credit = result if isinstance(result, Credit) else Credit(result)
        changed = credit.advantages
        if not isinstance(changed, Tensor) or changed.shape != advantages.shape or not changed.isfinite().all():
            raise UserError(f"The credit '{self.name}' must return a finite tensor of shape {tuple(advantages.shape)}.")
        if wrong := [name for name, loss in credit.losses.items() if not isinstance(loss, Tensor) or loss.ndim]:
            raise UserError(f"The loss '{wrong[0]}' of the credit '{self.name}' must be a tensor of one number.")
        curves = {name: torch.as_tensor(value).detach().to(changed).mean() for name, value in credit.curves.items()}
        return Credit(changed.detach(), credit.losses, curves)
