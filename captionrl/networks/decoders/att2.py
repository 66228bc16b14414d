"""Att2in and Att2all (Rennie et al. 2017): an LSTM with a maxout cell input, and attention."""

from typing import ClassVar

import torch
from torch import Tensor

from captionrl.features import GRID, Features
from captionrl.networks.attention import AdditiveAttention, Attended
from captionrl.networks.base import Shapes
from captionrl.networks.decoders.base import Decoder, DecoderSettings
from captionrl.networks.layers import ImageMap, lstm_update
from captionrl.networks.rows import ActiveCaptions, State
from captionrl.networks.stepwise import StepLinear
from captionrl.policies import Step


class Att2in(Decoder):
    """The attended feature enters the cell input alone."""

    levels = (GRID,)
    context_in_all_gates: ClassVar[bool] = False

    def __init__(self, settings: DecoderSettings, shapes: Shapes) -> None:
        super().__init__(settings, shapes)
        width = settings.width
        self.grid = ImageMap(GRID, shapes, width, settings.feature_dropout)
        self.attention = AdditiveAttention(width, settings.attention_width)
        self.gates = StepLinear(2 * width, 5 * width)
        self.context = StepLinear(width, (6 if self.context_in_all_gates else 2) * width, bias=False)

    def encode(self, features: Features) -> Attended:
        return self.attention.prepare(self.grid(features))

    def start(self, memory: Attended, rows: ActiveCaptions) -> State:
        zeros = self.head.weight.new_zeros(len(rows), self.settings.width)
        return zeros, zeros

    def step(self, memory: Attended, rows: ActiveCaptions, words: Tensor, state: State) -> Step:
        width, (hidden, cell) = self.settings.width, state
        context, weights = self.attention(memory, rows, hidden)
        gates = self.gates(torch.cat([self.embed(words), hidden], 1))
        gate_logits, maxout_inputs = gates.split([3 * width, 2 * width], 1)
        from_context, to_output = self.context(context), 0
        if self.context_in_all_gates:
            to_gates, from_context, to_output = from_context.split([3 * width, 2 * width, width], 1)
            gate_logits = gate_logits + to_gates
        candidate = torch.maximum(*(maxout_inputs + from_context).chunk(2, 1))
        hidden, cell = lstm_update(gate_logits, candidate, cell)
        return Step(self.dropout(hidden + to_output), (hidden, cell), {GRID: weights})


class Att2all(Att2in):
    """The attended feature also enters every gate and the output."""

    context_in_all_gates = True
