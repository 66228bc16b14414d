"""TopDown (Anderson et al. 2018), and HAF (Wu et al. 2020), which is TopDown over two levels.

h¹ = LSTM([h²; E·w; mean v of each level]);  A = attention over each level from h¹;  h² = LSTM([each A; h¹])
"""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from captionrl.features import FINE, GRID, Features
from captionrl.networks.attention import AdditiveAttention, Attended
from captionrl.networks.base import Shapes
from captionrl.networks.decoders.base import Decoder, DecoderSettings
from captionrl.networks.layers import ImageMap, LSTMCell
from captionrl.networks.rows import ActiveCaptions, State
from captionrl.networks.stepwise import StepLinear
from captionrl.policies import Step


class Memory(NamedTuple):
    levels: list[Attended]
    mean_gates: Tensor  # (B, 4H): the means are the same at every step, so their product is taken once


class TopDown(Decoder):
    levels: ClassVar[tuple[str, ...]] = (GRID,)

    def __init__(self, settings: DecoderSettings, shapes: Shapes) -> None:
        super().__init__(settings, shapes)
        width, depth = settings.width, len(self.levels)
        self.grids = nn.ModuleList(ImageMap(level, shapes, width, settings.feature_dropout) for level in self.levels)
        self.attention = nn.ModuleList(AdditiveAttention(width, settings.attention_width) for _ in self.levels)
        self.mean_gates = nn.Linear(depth * width, 4 * width, bias=False)
        self.attention_lstm = LSTMCell(2 * width, width)
        self.language_lstm = LSTMCell((depth + 1) * width, width)
        self.deep_output = StepLinear((depth + 2) * width, width) if settings.deep_output else None

    def encode(self, features: Features) -> Memory:
        grids = [grid(features) for grid in self.grids]
        levels = [attention.prepare(grid) for attention, grid in zip(self.attention, grids, strict=True)]  # type: ignore[operator]
        return Memory(levels, self.mean_gates(torch.cat([grid.mean() for grid in grids], 1)))

    def start(self, memory: Memory, rows: ActiveCaptions) -> State:
        return self.attention_lstm.zeros(len(rows)) * 2

    def step(self, memory: Memory, rows: ActiveCaptions, words: Tensor, state: State) -> Step:
        word, (h1, c1, h2, c2) = self.embed(words), state
        h1, c1 = self.attention_lstm([h2, word], h1, c1, fixed=rows.of(memory.mean_gates))
        attended = [attend(level, rows, h1) for attend, level in zip(self.attention, memory.levels, strict=True)]
        contexts, weights = zip(*attended, strict=True)
        h2, c2 = self.language_lstm([*contexts, h1], h2, c2)
        output = self.deep_output(torch.cat([word, h2, *contexts], 1)) if self.deep_output else h2
        return Step(self.dropout(output), (h1, c1, h2, c2), dict(zip(self.levels, weights, strict=True)))


class Haf(TopDown):
    levels = (FINE, GRID)
