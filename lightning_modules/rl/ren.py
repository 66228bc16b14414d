"""REN's own update, which follows each of the captioner's (Wu et al. Eq. 18)."""

from collections.abc import Callable

import torch
from torch import Tensor

from captionrl.networks.ren import RevaluationNetwork
from captionrl.runtime.ranks import sum_over_ranks
from captionrl.text.special import PAD
from datamodules.batch import Batch
from lightning_modules.losses import ren_loss
from lightning_modules.rl.settings import RenSettings
from rewards.credit.ren_weights import draw_credit
from rewards.rollout import Rollout


class RenTrainer:
    """REN is frozen outside `update`, so Lightning and DDP see one optimiser and no unused parameters."""

    def __init__(self, ren: RevaluationNetwork, settings: RenSettings) -> None:
        self.ren, self.settings = ren.requires_grad_(False), settings
        self.pending: list[tuple[Rollout, Tensor]] = []  # several when gradients accumulate

    def weigh(self, rollout: Rollout) -> tuple[Tensor, dict[str, Tensor]]:
        """W for each token, (B, S, T), and curves of what REN has learnt, without the noise of the draw."""
        credit = draw_credit(self.ren, rollout.grouped)
        self.pending.append((rollout, credit.draws))
        spread, mean = torch.std_mean(credit.means[rollout.grouped != PAD].sigmoid(), correction=0)
        return credit.weights, {"ren/weight": mean, "ren/spread": spread}

    def update(self, gain_of: Callable[[Batch], Tensor]) -> dict[str, Tensor]:
        """One SGD step on the weights that were drawn since the last. `gain_of` gives R⁺ − b, as (B, 1)."""
        pending, self.pending = self.pending, []
        gains = [gain_of(rollout.batch) for rollout, _ in pending]
        parameters = list(self.ren.requires_grad_(True).parameters())
        with torch.enable_grad():
            losses = [
                ren_loss(self.ren(rollout.grouped), draws, rollout.grouped != PAD, gain, self.settings.gamma)
                for (rollout, draws), gain in zip(pending, gains, strict=True)
            ]
            loss = torch.stack(losses).mean()
            batch = pending[0][0].batch
            gradients = torch.autograd.grad(loss * len(batch) / len(batch.all_references), parameters)
        self.ren.requires_grad_(False)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.sub_(sum_over_ranks(gradient), alpha=self.settings.lr)
        return {"loss/ren": loss.detach(), "ren/gain": torch.cat(gains).mean()}
