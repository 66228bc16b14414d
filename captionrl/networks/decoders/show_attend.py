"""Soft and hard attention (Xu et al. 2015). The soft one is MLPR's "Attention" policy."""

import torch
from torch import Tensor, nn

from captionrl.features import GRID, Features
from captionrl.networks.attention import AdditiveAttention, Attended, weighted_sum
from captionrl.networks.base import Shapes
from captionrl.networks.decoders.base import Decoder, DecoderSettings
from captionrl.networks.layers import ImageMap, LSTMCell, tanh
from captionrl.networks.rows import ActiveCaptions, State
from captionrl.networks.stepwise import StepLinear
from captionrl.policies import Step


class SoftAttention(Decoder):
    levels = (GRID,)

    def __init__(self, settings: DecoderSettings, shapes: Shapes) -> None:
        super().__init__(settings, shapes)
        width = settings.width
        self.grid = ImageMap(GRID, shapes, width, settings.feature_dropout)
        self.attention = AdditiveAttention(width, settings.attention_width)
        self.initial = nn.Linear(width, 2 * width)
        self.context_gate = StepLinear(width, 1)
        self.lstm = LSTMCell(2 * width, width)
        self.deep_output = StepLinear(3 * width, width)

    def encode(self, features: Features) -> Attended:
        return self.attention.prepare(self.grid(features))

    def start(self, memory: Attended, rows: ActiveCaptions) -> State:
        return rows.of(tanh(self.initial(memory.level.mean()))).chunk(2, 1)

    def step(self, memory: Attended, rows: ActiveCaptions, words: Tensor, state: State) -> Step:
        word, (hidden, cell) = self.embed(words), state
        weights = self.focus(self.attention.weights(memory, rows, hidden))
        context = weighted_sum(memory.level.vectors, rows, weights) * (2 * self.context_gate(hidden).sigmoid())
        hidden, cell = self.lstm([word, context], hidden, cell)
        output = self.deep_output(torch.cat([word, hidden, context], 1))
        return Step(self.dropout(output), (hidden, cell), {GRID: weights})

    def focus(self, weights: Tensor) -> Tensor:
        return weights


class HardAttention(SoftAttention):
    """Attends to one region: sampled in training, else the most likely. It uses the straight-through gradient."""

    def focus(self, weights: Tensor) -> Tensor:
        with torch.no_grad():
            # Dividing probabilities by exponential noise and taking the argmax samples from them (Gumbel-max).
            scores = weights / torch.empty_like(weights).exponential_() if self.training else weights
            chosen = torch.zeros_like(weights).scatter_(1, scores.argmax(1, keepdim=True), 1)
        return chosen + (weights - weights.detach())
