"""A policy encodes each image once, and then predicts one token at a time. Sampling and scoring are built on that."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from captionrl.errors import UserError
from captionrl.features import Features, device_of, image_count
from captionrl.networks.base import Network
from captionrl.networks.rows import ActiveCaptions, Packed, Padded, select
from captionrl.policies.distribution import SOFTMAX, Distribution
from captionrl.policies.sampling import Samples, common_uniforms, draw, padded_samples, unroll
from captionrl.policies.tokenizer import Tokenizer


class Step(NamedTuple):
    output: Tensor  # (N, ...), which `Policy.logits` turns into the next token's logits
    state: Any  # what `Policy.reorder` takes: by default a tensor or a tuple of them, with a row for each caption
    attention: dict[str, Tensor] | None = None  # (N, K) for each level that was attended to


class Policy(Network, ABC):
    """A subclass gives `tokenizer`, `levels`, `start` and `step`. It may override the rest for speed."""

    tokenizer: Tokenizer

    def encode(self, features: Features) -> Any:
        """The work that is done once per image. The result comes back as `memory`."""
        return features

    @abstractmethod
    def start(self, memory: Any, rows: ActiveCaptions) -> Any:
        """The state before the first token."""

    @abstractmethod
    def step(self, memory: Any, rows: ActiveCaptions, tokens: Tensor, state: Any, /) -> Step:
        """Read each row's last token (N,), which is the start token at first."""

    def logits(self, output: Tensor) -> Tensor:
        """(N, V) in full precision, with −∞ for any token that must never be generated."""
        return output.float()

    def reorder(self, state: Any, index: Tensor) -> Any:
        """The state of these rows. Search repeats some rows, and finished captions leave."""
        return state.index_select(0, index) if isinstance(state, Tensor) else select(state, index)

    def first_rows(self, state: Any, count: int, device: torch.device) -> Any:
        return self.reorder(state, torch.arange(count, device=device))

    def has_fixed_shapes(self, device: torch.device, length: int) -> bool:
        """Whether greedy search keeps finished captions in the batch, so that it never waits for this device."""
        return False

    def frozen(self) -> Self:
        """The policy as it is now, which training leaves alone."""
        return copy.deepcopy(self).requires_grad_(False).eval()

    def parameter_groups(self, lr: float) -> list[dict[str, Any]]:
        """For the optimiser, whose rate is `lr` unless a group has its own."""
        return [{"params": list(self.parameters())}]

    def generating(self) -> AbstractContextManager[Any]:
        """Is open while captions are written, which takes each rank a different number of steps."""
        return nullcontext()

    def start_at_frequencies(self, word_counts: Tensor) -> None:
        """A new policy is told how often each of the data's words occurs, and may begin from that."""

    def sample(
        self, features: Features, per_image: int, max_length: int, distribution: Distribution = SOFTMAX
    ) -> Samples:
        """Draws and scores in one pass, so that the gradient is of the very distribution that the tokens came from."""
        rows, memory = (
            ActiveCaptions.every(image_count(features), per_image, device_of(features)),
            self.encode(features),
        )
        uniforms = common_uniforms(rows, max_length)
        chosen: list[Tensor] = []

        def next_tokens(rows: ActiveCaptions, tokens: Tensor, state: Any) -> tuple[Tensor, Any]:
            step = self.step(memory, rows, tokens, state)
            log_probs = distribution.log_probs(self.logits(step.output))
            drawn = draw(log_probs.detach().exp(), next(uniforms)[rows.slot])
            chosen.append(log_probs.gather(1, drawn[:, None])[:, 0])
            return drawn, step.state

        tokens = unroll(next_tokens, self.reorder, self.tokenizer, rows, self.start(memory, rows), max_length)
        return padded_samples(tokens, self.tokenizer.padding, torch.cat(chosen), per_image)

    def score(self, features: Features, captions: Tensor, distribution: Distribution = SOFTMAX) -> Tensor:
        """log p of each token of (B, R, T) captions under the distribution that `sample` draws from; 0 for padding."""
        return self._score_by_steps(features, captions, distribution, smoothing=0.0, scheduled_sampling=0.0)

    def score_references(
        self, features: Features, captions: Tensor, smoothing: float = 0.0, scheduled_sampling: float = 0.0
    ) -> Tensor:
        """`score` for XE training.

        `smoothing` moves that share of each target evenly onto all tokens.
        `scheduled_sampling` is the chance that a step reads a sampled token instead of the caption's.
        """
        return self._score_by_steps(features, captions, SOFTMAX, smoothing, scheduled_sampling)

    def _score_by_steps(
        self,
        features: Features,
        captions: Tensor,
        distribution: Distribution,
        smoothing: float,
        scheduled_sampling: float,
    ) -> Tensor:
        packed, scores = Packed(captions.flatten(0, 1), self.tokenizer.padding), []
        steps = self.teacher_force(features, captions, packed, scheduled_sampling)
        for step, targets in zip(steps, packed.pack(captions).split(packed.counts), strict=True):
            logits = self.logits(step.output)
            if logits.shape[1:] != (self.tokenizer.size,):
                raise UserError(
                    f"{type(self).__name__} gives logits of shape {tuple(logits.shape)}, "
                    f"and its tokenizer has {self.tokenizer.size} tokens."
                )
            log_probs = distribution.log_probs(logits, targets)
            score = log_probs.gather(1, targets[:, None])[:, 0]
            if smoothing:
                allowed = log_probs.isfinite()
                score = score.lerp(log_probs.where(allowed, 0).sum(1) / allowed.sum(1), smoothing)
            scores.append(score)
        return packed.unpack(torch.cat(scores)).view(captions.shape)

    def teacher_force(
        self, features: Features, captions: Tensor, packed: Packed, scheduled_sampling: float = 0.0
    ) -> Iterator[Step]:
        """The steps that predict the given (B, R, T) captions' tokens, in `packed`'s order."""
        memory, rows = self.encode(features), ActiveCaptions.at(packed.order, captions.shape[1])
        state, step = self.start(memory, rows), None
        previous_tokens = F.pad(captions[..., :-1], (1, 0), value=self.tokenizer.start_token)
        for tokens in packed.pack(previous_tokens).split(packed.counts):
            if scheduled_sampling and step:
                uniform = torch.rand(len(tokens), dtype=torch.float32, device=tokens.device)
                is_sampled = uniform < scheduled_sampling
                drawing = packed.order if isinstance(packed, Padded) else is_sampled.nonzero()[:, 0]
                drawn = draw(self.logits(step.output[drawing]).detach().softmax(1))
                tokens = tokens.index_put((drawing,), drawn).where(is_sampled, tokens)
            state = self.first_rows(state, len(tokens), tokens.device)
            step = self.step(memory, rows[: len(tokens)], tokens, state)
            if not isinstance(step, Step):
                raise UserError(f"{type(self).__name__}.step must return Step(logits, state), from captionrl.policies.")
            state = step.state
            yield step
