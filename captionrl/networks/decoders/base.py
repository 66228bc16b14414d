"""The decoder seam: encode the features once, then step. Scoring, sampling and search are built on those."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captionrl.features import Features
from captionrl.networks.base import Network, Shapes
from captionrl.networks.layers import Dropout
from captionrl.networks.rows import ActiveCaptions, Packed, State, first
from captionrl.networks.stepwise import StepEmbedding, shared_weight_gradients
from captionrl.networks.word_head import WordHead, draw
from captionrl.runtime.settings import require_range
from captionrl.text.special import BOS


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

    def __post_init__(self) -> None:
        require_range(self, "width", "attention_width", "layers", "heads", low=1)
        require_range(self, "dropout", "feature_dropout", low=0, high=0.99)


class Step(NamedTuple):
    output: Tensor  # (N, width), for the word head
    state: State
    attention: dict[str, Tensor] | None = None  # (N, K) for each level that was attended to


class Decoder(Network, ABC):
    settings: DecoderSettings

    def __init__(self, settings: DecoderSettings, shapes: Shapes) -> None:
        super().__init__(settings, shapes)
        self.embedding = StepEmbedding(shapes.vocabulary, settings.width)
        self.dropout = Dropout(settings.dropout)
        self.head = WordHead(settings.width, shapes.vocabulary)
        if settings.tie_embeddings:
            self.head.weight = nn.init.normal_(self.embedding.weight, std=settings.width**-0.5)

    @abstractmethod
    def encode(self, features: Features) -> Any:
        """The work that is done once per image. The result comes back as `memory`."""

    @abstractmethod
    def start(self, memory: Any, rows: ActiveCaptions) -> State:
        """The state before the first word."""

    @abstractmethod
    def step(self, memory: Any, rows: ActiveCaptions, words: Tensor, state: State) -> Step:
        """Read each row's last word (N,), which is BOS at first."""

    def embed(self, words: Tensor) -> Tensor:
        embedded = self.embedding(words)
        if self.settings.tie_embeddings:  # weights that suit logits are too faint as inputs
            embedded = embedded * (self.settings.width**0.5 / 2)
        return self.dropout(embedded)

    def score(
        self, features: Features, captions: Tensor, ban: bool = True, smoothing: float = 0.0, own_words: float = 0.0
    ) -> Tensor:
        """log p of each token of (B, R, T) captions, and 0 for padding.

        With `ban`, p is the distribution that sampling draws from. Training on references needs it off, for UNK.
        `smoothing` moves that share of each target evenly onto the whole vocabulary.
        `own_words` is the chance that a step reads a sampled word instead of the caption's (scheduled sampling).
        """
        packed = Packed(captions.flatten(0, 1))
        if own_words:
            outputs = self._stepped_outputs(features, captions, packed, own_words)
        else:
            outputs = self.outputs(features, captions, packed)
        words = packed.pack(captions)
        probabilities = self.head.probabilities(outputs, self.head.buffer(len(outputs)), ban)
        log_probs = self.head.log_prob(outputs, words, probabilities)
        if smoothing:
            log_probs = log_probs - smoothing * self.head.margin_over_mean(outputs, words)
        return packed.unpack(log_probs).view(captions.shape)

    def outputs(self, features: Features, captions: Tensor, packed: Packed) -> Tensor:
        """Every step's output, packed. A decoder that has a faster way than stepping overrides this."""
        return self._stepped_outputs(features, captions, packed)

    def _stepped_outputs(self, features: Features, captions: Tensor, packed: Packed, own_words: float = 0.0) -> Tensor:
        with shared_weight_gradients(self):
            return torch.cat([step.output for step in self.follow(features, captions, packed, own_words)])

    def follow(self, features: Features, captions: Tensor, packed: Packed, own_words: float = 0.0) -> Iterator[Step]:
        """The steps that predict the given captions' tokens, in `packed`'s order."""
        memory, rows = self.encode(features), ActiveCaptions.at(packed.order, captions.shape[1])
        state, step = self.start(memory, rows), None
        for words in packed.pack(last_words(captions)).split(packed.counts):
            if own_words and step:
                uniform = torch.rand(len(words), dtype=torch.float32, device=words.device)
                (own,) = (uniform < own_words).nonzero(as_tuple=True)
                words = words.index_put((own,), draw(self.head.logits(step.output[own]).softmax(1)))
            step = self.step(memory, rows[: len(words)], words, first(state, len(words)))
            state = step.state
            yield step


def last_words(captions: Tensor) -> Tensor:
    """The word that comes before each token."""
    return F.pad(captions[..., :-1], (1, 0), value=BOS)
