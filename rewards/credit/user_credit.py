"""A user's function or class as a credit part."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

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
        return Credit(changed.detach(), credit.losses, {name: value.detach() for name, value in credit.curves.items()})

    def parameter_groups(self) -> Iterator[dict[str, Any]]:
        if isinstance(self.function, nn.Module) and (parameters := list(self.function.parameters())):
            yield {"params": parameters}
