"""Soft attention (Xu et al. 2015), which is MLPR's "Attention" policy."""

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
        weights = self.focus(self.attention.weights(memory, rows, hidden), rows)
        context = weighted_sum(memory.level.vectors, rows, weights) * (2 * self.context_gate(hidden).sigmoid())
        hidden, cell = self.lstm([word, context], hidden, cell)
        output = self.deep_output(torch.cat([word, hidden, context], 1))
        return Step(self.dropout(output), (hidden, cell), {GRID: weights})

    def focus(self, weights: Tensor, rows: ActiveCaptions) -> Tensor:
        return weights
