"""Decoders that read only the pooled feature."""

from torch import Tensor, nn

from captionrl.features import POOLED, Features
from captionrl.networks.base import Shapes
from captionrl.networks.decoders.base import Decoder, DecoderSettings
from captionrl.networks.layers import ImageMap, LSTMCell
from captionrl.networks.rows import ActiveCaptions, State
from captionrl.policies import Step


class CnnRnn(Decoder):
    """MLPR's Eq. 1: the image is the LSTM's first input."""

    levels = (POOLED,)

    def __init__(self, settings: DecoderSettings, shapes: Shapes) -> None:
        super().__init__(settings, shapes)
        self.image = ImageMap(POOLED, shapes, settings.width, settings.feature_dropout)
        self.lstm = LSTMCell(settings.width, settings.width)

    def encode(self, features: Features) -> State:
        image = self.image(features).vectors[:, 0]
        return self.lstm([image], *self.lstm.zeros(len(image)))

    def start(self, memory: State, rows: ActiveCaptions) -> State:
        return tuple(rows.of(part) for part in memory)

    def step(self, memory: State, rows: ActiveCaptions, words: Tensor, state: State) -> Step:
        hidden, cell = self.lstm([self.embed(words)], *state)
        return Step(self.dropout(hidden), (hidden, cell))


class FedLstm(Decoder):
    """The image is an input at every step. On a few thousand images this learns far more, for the same compute."""

    levels = (POOLED,)

    def __init__(self, settings: DecoderSettings, shapes: Shapes) -> None:
        super().__init__(settings, shapes)
        self.image = ImageMap(POOLED, shapes, settings.width, settings.feature_dropout)
        self.image_gates = nn.Linear(settings.width, 4 * settings.width, bias=False)
        self.lstm = LSTMCell(settings.width, settings.width)

    def encode(self, features: Features) -> Tensor:
        return self.image_gates(self.image(features).vectors[:, 0])

    def start(self, memory: Tensor, rows: ActiveCaptions) -> State:
        return self.lstm.zeros(len(rows))

    def step(self, memory: Tensor, rows: ActiveCaptions, words: Tensor, state: State) -> Step:
        hidden, cell = self.lstm([self.embed(words)], *state, fixed=rows.of(memory))
        return Step(self.dropout(hidden), (hidden, cell))
