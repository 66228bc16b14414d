"""The pieces that networks are made of."""

import numpy as np
import torch
from torch import Tensor, nn

from captionrl.features import Features, Level
from captionrl.networks.base import Shapes
from captionrl.networks.stepwise import StepLinear

# The standard deviation that image features are scaled to. Adam moves every weight at about the same rate, so thousands
# of inputs with a standard deviation of 1 would soon saturate the LSTM's gates.
FEATURE_SPREAD = 0.3


class Dropout(nn.Dropout):
    def forward(self, inputs: Tensor) -> Tensor:
        if not self.training or self.p == 0 or not inputs.is_cpu or torch.compiler.is_compiling():
            return super().forward(inputs)
        # On a CPU, torch draws one number at a time. NumPy fills 16 bits for each entry over ten times as fast.
        generator = np.random.SFC64(int(torch.randint(2**62, ())))
        bits = torch.from_numpy(generator.random_raw(-(-inputs.numel() // 4)).view(np.int16)[: inputs.numel()])
        kept = bits.ge_(int(self.p * 2**16) - 2**15).view(inputs.shape).to(inputs.dtype)
        return (inputs * kept).mul_(1 / (1 - self.p))


def tanh(inputs: Tensor) -> Tensor:
    """On a CPU, torch's sigmoid is about three times as fast as its tanh."""
    if inputs.device.type == "cpu" and inputs.dtype == torch.float32:
        return (inputs + inputs).sigmoid_().mul(2).sub_(1)
    return inputs.tanh()


class ImageMap(nn.Module):
    """A linear map of one level's features. They are standardised first, so one recipe suits any backbone."""

    def __init__(self, level: str, shapes: Shapes, width: int, dropout: float) -> None:
        super().__init__()
        self.level = level
        self.centre = nn.Buffer(torch.zeros(shapes.features[level]))
        self.scale = nn.Buffer(torch.ones(()))
        self.dropout = Dropout(dropout)
        self.linear = nn.Linear(shapes.features[level], width)

    def calibrate(self, features: Features) -> None:
        """Set the mean and scale from a sample.

        All channels share one scale, because a scale per channel would blow up the channels that are nearly always
        zero.
        """
        vectors, mask = features[self.level]
        vectors = (vectors.flatten(0, 1) if mask is None else vectors[mask]).float()
        std = vectors.var(0, correction=0).mean().sqrt()
        self.centre.copy_(vectors.mean(0))
        self.scale.fill_(FEATURE_SPREAD / float(std) if std > 0 else 1)

    def forward(self, features: Features) -> Level:
        vectors, mask = features[self.level]
        # A dropped channel is dropped in the whole image, or averaging over regions would undo the dropout.
        gains = self.dropout(self.scale.expand(len(vectors), 1, len(self.centre)))
        return Level(self.linear(vectors.to(self.centre.dtype, copy=True).sub_(self.centre).mul_(gains)), mask)


def calibrate(network: nn.Module, features: Features) -> None:
    """Fit a new network's image maps to a sample of training features."""
    for layer in network.modules():
        if isinstance(layer, ImageMap):
            layer.calibrate(features)


class LSTMCell(nn.Module):
    def __init__(self, input_width: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.gates = StepLinear(input_width + width, 4 * width)

    def zeros(self, rows: int) -> tuple[Tensor, Tensor]:
        zeros = self.gates.weight.new_zeros(rows, self.width)
        return zeros, zeros

    def forward(
        self, inputs: list[Tensor], hidden: Tensor, cell: Tensor, fixed: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`fixed` (N, 4H) is added to the gates. It is precomputed from inputs that are the same at every step."""
        gates = self.gates(torch.cat([*inputs, hidden], 1))
        if fixed is not None:
            gates = gates + fixed
        gate_logits, candidate = gates.split([3 * self.width, self.width], 1)
        return lstm_update(gate_logits, tanh(candidate), cell)


def lstm_update(gate_logits: Tensor, candidate: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    input_gate, forget_gate, output_gate = gate_logits.sigmoid().chunk(3, 1)
    cell = torch.addcmul(forget_gate * cell, input_gate, candidate)
    return output_gate * tanh(cell), cell
