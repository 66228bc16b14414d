"""Several policies as one, so that every way of decoding works on them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from captionrl.features import Features
from captionrl.networks.base import Shapes
from captionrl.networks.rows import ActiveCaptions
from captionrl.policies import Policy, Step


class Ensemble(Policy):
    """The mean of its members' probabilities of the next token. It decodes, and cannot be trained or saved."""

    def __init__(self, members: Sequence[Policy]) -> None:
        widths = {level: member.shapes.features[level] for member in members for level in member.levels}
        super().__init__(members[0].settings, Shapes(members[0].shapes.vocabulary, widths))
        self.members: Any = nn.ModuleList(members)
        self.levels = tuple(widths)  # type: ignore[misc]
        self.tokenizer = members[0].tokenizer
        self.eval()

    def encode(self, features: Features) -> list[Any]:
        return [member.encode(features) for member in self.members]

    def start(self, memories: list[Any], rows: ActiveCaptions) -> list[Any]:
        return [member.start(memory, rows) for member, memory in zip(self.members, memories, strict=True)]

    def reorder(self, states: list[Any], index: Tensor) -> list[Any]:
        return [member.reorder(state, index) for member, state in zip(self.members, states, strict=True)]

    def step(self, memories: list[Any], rows: ActiveCaptions, tokens: Tensor, states: list[Any]) -> Step:
        """Its output is the (N, V) log-probabilities. A level's attention is that of the first member that has it."""
        next_states, attention, log_probs = [], dict[str, Tensor](), []
        for member, memory, state in zip(self.members, memories, states, strict=True):
            step = member.step(memory, rows, tokens, state)
            next_states.append(step.state)
            attention = (step.attention or {}) | attention
            log_probs.append(member.logits(step.output).log_softmax(1))
        return Step(torch.stack(log_probs).logsumexp(0) - math.log(len(log_probs)), next_states, attention)
