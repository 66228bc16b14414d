"""Hard attention (Xu et al. 2015): one region for each word, chosen by a policy that REINFORCE trains.

The log-probabilities that it returns keep their values, and carry the score function's gradient as well.
So the XE and RL losses are those of every other decoder.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from captionrl.features import Features
from captionrl.networks.decoders.show_attend import SoftAttention
from captionrl.networks.rows import ActiveCaptions, by_steps
from captionrl.policies import SOFTMAX, Distribution, Samples
from captionrl.policies.sampling import padded_samples
from captionrl.text.special import PAD

SOFT_SHARE = 0.5  # of XE's captions get the expected context instead, which is the paper's way to lower the variance


class HardAttention(SoftAttention):
    """The region is drawn in training mode, and is otherwise the likeliest."""

    is_capturable = False  # its steps record their choices
    _choices: list[Tensor] | None = None  # each step's log-probabilities of its regions, while they are recorded
    _is_soft: Tensor | None = None  # for each caption

    def focus(self, weights: Tensor, rows: ActiveCaptions) -> Tensor:
        with torch.no_grad():
            # Dividing probabilities by exponential noise and taking the argmax samples from them (Gumbel-max).
            scores = weights / torch.empty_like(weights).exponential_() if self.training else weights
            region = scores.argmax(1, keepdim=True)
        is_soft = (
            torch.zeros_like(region, dtype=torch.bool) if self._is_soft is None else self._is_soft[rows.slot, None]
        )
        if self._choices is not None:
            self._choices.append((weights.gather(1, region).float().log() * ~is_soft)[:, 0])
        return weights.where(is_soft, torch.zeros_like(weights).scatter_(1, region, 1))

    def sample(
        self, features: Features, per_image: int, max_length: int, distribution: Distribution = SOFTMAX
    ) -> Samples:
        """A word's advantage also goes to the region that was chosen for it."""
        if not self.training:
            return super().sample(features, per_image, max_length, distribution)
        with self._recording() as choices:
            tokens, log_probs = super().sample(features, per_image, max_length, distribution)
        chosen = padded_samples(tokens.flatten(0, 1), PAD, torch.cat(choices), per_image).log_probs
        return Samples(tokens, log_probs + (chosen - chosen.detach()))

    def score_references(
        self, features: Features, captions: Tensor, smoothing: float = 0.0, scheduled_sampling: float = 0.0
    ) -> Tensor:
        """A region earns the log-probability of its word and the later ones, less what soft attention gives them."""
        arguments, device = (features, captions, smoothing, scheduled_sampling), captions.device
        if not self.training:
            return super().score_references(*arguments)
        is_soft = torch.rand(captions.shape[:2].numel(), device=device) < SOFT_SHARE
        same_dropout = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
        with same_dropout, torch.no_grad(), self._recording(torch.ones_like(is_soft)):
            baseline = super().score_references(*arguments)
        torch.clear_autocast_cache()  # casts that were made without a gradient must not be reused with one
        with self._recording(is_soft) as choices:
            log_probs = super().score_references(*arguments)
        chosen = by_steps(captions.flatten(0, 1)).unpack(torch.cat(choices)).view(captions.shape)
        advantages = (log_probs.detach() - baseline).flip(-1).cumsum(-1).flip(-1)
        return log_probs + advantages * (chosen - chosen.detach())

    @contextmanager
    def _recording(self, is_soft: Tensor | None = None) -> Iterator[list[Tensor]]:
        self._choices, self._is_soft = [], is_soft
        try:
            yield self._choices
        finally:
            self._choices = self._is_soft = None
