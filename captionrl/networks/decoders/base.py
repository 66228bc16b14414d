"""Word decoders: policies over the data's own vocabulary, with faster ways to sample and to score."""

from abc import ABC
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captionrl.features import Features, device_of, image_count
from captionrl.networks.base import Shapes
from captionrl.networks.layers import Dropout
from captionrl.networks.rows import ActiveCaptions, Packed, Padded, State, by_steps, first
from captionrl.networks.stepwise import StepEmbedding, shared_weight_gradients
from captionrl.networks.word_head import WordHead
from captionrl.policies import SOFTMAX, Distribution, Policy, Samples
from captionrl.policies.sampling import common_uniforms, draw, padded_samples, unroll, unroll_fixed
from captionrl.policies.subword_tokenizer import FEWEST_PIECES, SubwordTokenizer
from captionrl.policies.word_tokenizer import WordTokenizer
from captionrl.runtime.cuda_graphs import replayed
from captionrl.runtime.settings import require_range
from captionrl.runtime.shapes import has_fixed_shapes
from captionrl.text.special import BOS, PAD

Drawn = tuple[Tensor, State]  # named, since torch.compile fails on a subscript in a nested function's annotations


@dataclass
class DecoderSettings:
    use: str = "attention"  # a built-in name, or file.py:Class
    width: int = 512
    attention_width: int = 512
    dropout: float = 0.5
    feature_dropout: float = 0.0  # of the image features' channels
    tie_embeddings: bool = False  # one matrix both reads and predicts words, which helps on small data
    deep_output: bool = False  # topdown and haf: words are also predicted from the last word and the contexts
    layers: int = 3  # transformer
    heads: int = 4
    subwords: int | None = None  # write with at most this many pieces of words, so that rare words are not lost
    keep_case: bool = False  # and punctuation; this switches sub-words on
    encoder_blocks: int = 0  # the encoder's last blocks that train too
    encoder_lr_factor: float = 0.1  # their rate, as a share of optimiser.lr
    augment: bool = True  # if they train, crop each image at random and vary its light
    options: dict[str, Any] = field(default_factory=dict)  # other keys, for the __init__ of a user's class

    def __post_init__(self) -> None:
        require_range(self, "width", "attention_width", "layers", "heads", low=1)
        require_range(self, "dropout", "feature_dropout", low=0, high=0.99)
        require_range(self, "subwords", low=FEWEST_PIECES, high=1_000_000)
        require_range(self, "encoder_blocks", "encoder_lr_factor", low=0)


class Decoder(Policy, ABC):
    """A subclass gives `encode`, `start` and `step`, whose output is the (N, width) input of the word head."""

    settings: DecoderSettings
    is_parallel = False  # it has `parallel_outputs`

    def __init__(self, settings: DecoderSettings, shapes: Shapes) -> None:
        super().__init__(settings, shapes)
        pieces = shapes.pieces
        self.tokenizer = SubwordTokenizer(pieces, settings.keep_case) if pieces else WordTokenizer(shapes.vocabulary)
        self.embedding = StepEmbedding(shapes.vocabulary, settings.width)
        self.dropout = Dropout(settings.dropout)
        self.head = WordHead(settings.width, shapes.vocabulary)
        if settings.tie_embeddings:
            self.head.weight = nn.init.normal_(self.embedding.weight, std=settings.width**-0.5)

    def logits(self, output: Tensor) -> Tensor:
        return self.head.logits(output)

    def has_fixed_shapes(self, device: torch.device, length: int) -> bool:
        return has_fixed_shapes(device, length)

    @property
    def is_capturable(self) -> bool:
        """A user's step may read values or keep records, which a CUDA graph would not repeat.

        A graph also passes no gradient back to its features, which an encoder that trains would need.
        """
        return type(self).__module__.startswith(f"{__package__}.") and not self.settings.encoder_blocks

    def first_rows(self, state: State, count: int, device: torch.device) -> State:
        return first(state, count)

    def start_at_frequencies(self, word_counts: Tensor) -> None:
        self.head.start_at(word_counts)

    def embed(self, words: Tensor) -> Tensor:
        embedded = self.embedding(words)
        if self.settings.tie_embeddings:  # weights that suit logits are too faint as inputs
            embedded = embedded * (self.settings.width**0.5 / 2)
        return self.dropout(embedded)

    def sample(
        self, features: Features, per_image: int, max_length: int, distribution: Distribution = SOFTMAX
    ) -> Samples:
        if self.has_fixed_shapes(device_of(features), max_length):
            return replayed(Decoder._sample_fixed, self, features, per_image, max_length, distribution)
        return self._sample_packed(features, per_image, max_length, distribution)

    def _sample_packed(
        self, features: Features, per_image: int, max_length: int, distribution: Distribution
    ) -> Samples:
        rows = ActiveCaptions.every(image_count(features), per_image, device_of(features))
        softmaxes = self.head.buffer(len(rows) * max_length)  # kept for the backward pass
        uniforms = common_uniforms(rows, max_length)
        outputs: list[Tensor] = []

        def next_words(rows: ActiveCaptions, words: Tensor, state: State) -> Drawn:
            step, filled = self.step(memory, rows, words, state), sum(map(len, outputs))
            outputs.append(step.output)
            buffer = softmaxes[filled : filled + len(rows)]
            softmax = self.head.probabilities(step.output, buffer, temperature=distribution.temperature)
            return draw(distribution.truncate_(softmax), next(uniforms)[rows.slot]), step.state

        with shared_weight_gradients(self):
            memory = self.encode(features)
            with self._stepping():
                tokens = unroll(next_words, self.reorder, self.tokenizer, rows, self.start(memory, rows), max_length)
        drawn = tokens.T != PAD  # picks tokens in the order in which the steps drew them
        words = tokens.T[drawn]
        if self._rescores():
            packed = Packed(tokens)
            parallel = self.parallel_outputs(memory, tokens.unflatten(0, (-1, per_image)), packed)
            outputs = [packed.unpack(parallel).transpose(0, 1)[drawn]]
        probabilities = softmaxes[: len(words), : self.head.out_features]
        log_probs = self.head.log_prob(torch.cat(outputs), words, probabilities, distribution.temperature)
        return padded_samples(tokens, PAD, log_probs, per_image)

    def _sample_fixed(self, features: Features, per_image: int, max_length: int, distribution: Distribution) -> Samples:
        rows = ActiveCaptions.every(image_count(features), per_image, device_of(features))
        outputs: list[Tensor] = []

        def next_words(rows: ActiveCaptions, words: Tensor, state: State) -> Drawn:
            step = self.step(memory, rows, words, state)
            outputs.append(step.output)
            return draw(distribution.log_probs(self.logits(step.output)).exp_()), step.state

        with shared_weight_gradients(self):
            memory = self.encode(features)
            with self._stepping():
                tokens = unroll_fixed(next_words, self.tokenizer, rows, self.start(memory, rows), max_length)
        padded = Padded(tokens)
        if self._rescores():
            outputs = [self.parallel_outputs(memory, tokens.unflatten(0, (-1, per_image)), padded)]
        log_probs = self.head.recomputed_log_prob(torch.cat(outputs), padded.pack(tokens), distribution)
        return padded_samples(tokens, PAD, log_probs, per_image)

    def _rescores(self) -> bool:
        """One parallel pass gives the gradient sooner than the steps do, but it would draw other dropout."""
        return self.is_parallel and torch.is_grad_enabled() and not self.training

    def _stepping(self) -> AbstractContextManager[Any]:
        return torch.no_grad() if self._rescores() else nullcontext()

    def score_references(
        self, features: Features, captions: Tensor, smoothing: float = 0.0, scheduled_sampling: float = 0.0
    ) -> Tensor:
        return self.score(features, captions, ban=False, smoothing=smoothing, scheduled_sampling=scheduled_sampling)

    def score(
        self,
        features: Features,
        captions: Tensor,
        distribution: Distribution = SOFTMAX,
        ban: bool = True,
        smoothing: float = 0.0,
        scheduled_sampling: float = 0.0,
    ) -> Tensor:
        """`ban` rules out the tokens that are never generated. References hold UNK, so XE training switches it off."""
        arguments = features, captions, distribution, ban, smoothing, scheduled_sampling
        # Scheduled sampling's share changes at every step, and a graph would keep the first.
        if scheduled_sampling or not self.has_fixed_shapes(captions.device, captions.shape[2]):
            return self._score(*arguments)
        return replayed(Decoder._score, self, *arguments)

    def _score(
        self,
        features: Features,
        captions: Tensor,
        distribution: Distribution,
        ban: bool,
        smoothing: float,
        scheduled_sampling: float,
    ) -> Tensor:
        packed = by_steps(captions.flatten(0, 1))
        if self.is_parallel and not scheduled_sampling:
            outputs = self.parallel_outputs(self.encode(features), captions, packed)
        else:
            with shared_weight_gradients(self):
                steps = self.teacher_force(features, captions, packed, scheduled_sampling)
                outputs = torch.cat([step.output for step in steps])
        words = packed.pack(captions)
        if isinstance(packed, Padded):
            log_probs = self.head.recomputed_log_prob(outputs, words, distribution, ban)
        else:
            temperature = distribution.temperature
            softmax = self.head.probabilities(outputs, self.head.buffer(len(outputs)), ban, temperature)
            log_probs = self.head.log_prob(outputs, words, distribution.truncate_(softmax, words), temperature)
        if smoothing:
            log_probs = log_probs - smoothing * self.head.margin_over_mean(outputs, words)
        return packed.unpack(log_probs).view(captions.shape)

    def parallel_outputs(self, memory: Any, captions: Tensor, packed: Packed) -> Tensor:
        """What `step` would give for each token of (B, R, T) captions, packed, and computed all at once."""
        raise NotImplementedError


def last_words(captions: Tensor) -> Tensor:
    """The word that comes before each token."""
    return F.pad(captions[..., :-1], (1, 0), value=BOS)
