"""REN, the revaluation network of Wu et al. 2020: how much does each word of a caption matter?"""

import torch
from torch import Tensor, nn

from captionrl.networks.base import Network, Shapes
from captionrl.networks.reader import CaptionReader, ReaderSettings
from captionrl.networks.rows import by_steps
from captionrl.networks.stepwise import StepLinear
from captionrl.text.special import PAD


class RevaluationNetwork(Network):
    def __init__(self, settings: ReaderSettings, shapes: Shapes) -> None:
        super().__init__(settings, shapes)
        self.reader = CaptionReader(settings, shapes.vocabulary)
        self.attention = nn.Linear(settings.hidden, 1, bias=False)
        # The first layer's input is [word state; attention-pooled states; mean state]. It is split into two layers, so
        # that the sentence part is computed once per caption instead of once per word.
        self.from_word = StepLinear(settings.hidden, settings.width)
        self.from_sentence = nn.Linear(2 * settings.hidden, settings.width, bias=False)
        self.output = StepLinear(settings.width, 1)

    def forward(self, captions: Tensor) -> Tensor:
        """μ_t for each token of (..., T) captions, and 0 for padding. A word's weight grows with sigmoid(μ)."""
        tokens = captions.flatten(0, -2)
        hidden, packed = self.reader(tokens)
        states, is_token = packed.unpack(hidden)[:, 1:], tokens != PAD  # (N, T, H), (N, T)
        attention = self.attention(states)[..., 0].masked_fill(~is_token, -torch.inf).softmax(1)
        uniform = is_token / is_token.sum(1, keepdim=True)
        pooled = torch.stack([attention, uniform], 1).to(states.dtype) @ states  # (N, 2, H)
        words = by_steps(tokens)
        of_word = self.from_word(states.flatten(0, 1)[words.places])
        of_sentence = self.from_sentence(pooled.flatten(1))[words.places // tokens.shape[1]]
        means = self.output((of_word + of_sentence).relu())[:, 0].to(self.output.weight.dtype)
        return words.unpack(means).view(captions.shape)
