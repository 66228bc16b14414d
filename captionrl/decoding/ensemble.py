"""Several decoders as one, so that every way of decoding works on them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn

from captionrl.features import Features
from captionrl.networks.base import Network, Shapes
from captionrl.networks.decoders import Decoder, Step
from captionrl.networks.rows import ActiveCaptions, State


@dataclass
class Memory:
    members: list[Any]
    state_sizes: list[int] = field(default_factory=list)  # how many of the joint state's tensors each member has


class _ReadyLogits(nn.Module):
    def logits(self, outputs: Tensor) -> Tensor:
        return outputs


class Ensemble(Decoder):
    """The mean of its members' probabilities of the next word. It decodes, and cannot be trained or saved."""

    def __init__(self, members: Sequence[Decoder]) -> None:
        widths = {level: member.shapes.features[level] for member in members for level in member.levels}
        Network.__init__(self, members[0].settings, Shapes(members[0].shapes.vocabulary, widths))
        self.members: Any = nn.ModuleList(members)
        self.levels = tuple(widths)  # type: ignore[misc]
        self.head = _ReadyLogits()  # type: ignore[assignment]
        self.eval()

    def encode(self, features: Features) -> Memory:
        return Memory([member.encode(features) for member in self.members])

    def start(self, memory: Memory, rows: ActiveCaptions) -> State:
        states = [member.start(own, rows) for member, own in zip(self.members, memory.members, strict=True)]
        memory.state_sizes = [len(state) for state in states]
        return tuple(chain.from_iterable(states))

    def step(self, memory: Memory, rows: ActiveCaptions, words: Tensor, state: State) -> Step:
        """Its output is the (N, V) log-probabilities. A level's attention is that of the first member that has it."""
        parts, states, attention, log_probs = iter(state), list[Tensor](), dict[str, Tensor](), []
        for member, own, size in zip(self.members, memory.members, memory.state_sizes, strict=True):
            step = member.step(own, rows, words, tuple(islice(parts, size)))
            states += step.state
            attention = (step.attention or {}) | attention
            log_probs.append(member.head.logits(step.output).log_softmax(1))
        return Step(torch.stack(log_probs).logsumexp(0) - math.log(len(log_probs)), tuple(states), attention)
