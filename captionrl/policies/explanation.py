"""What a model has to say about each token of its captions: where it looked, and REN's weight."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from captionrl.features import Features
from captionrl.networks.rows import Packed
from captionrl.policies.base import Policy
from captionrl.text.word_kinds import mean_by_kind


@dataclass
class Explanation:
    caption: str
    tokens: list[str]  # with <eos>, if the caption ended
    attention: dict[str, Tensor]  # (tokens, K) for each level that the decoder attends to
    word_weights: list[float] | None  # REN's sigmoid(μ), if the model has one

    def weights_by_kind(self) -> dict[str, float]:
        return mean_by_kind(zip(self.tokens, self.word_weights, strict=True)) if self.word_weights else {}


@torch.no_grad()
def explain_captions(networks: Mapping[str, Any], features: Features, captions: Tensor) -> list[Explanation]:
    """One for each of (B, T) captions."""
    policy: Policy = networks["decoder"]
    tokenizer = policy.tokenizer
    packed = Packed(captions, tokenizer.padding)
    steps = [step.attention or {} for step in policy.teacher_force(features, captions[:, None], packed)]
    attention = {level: packed.unpack(torch.cat([step[level] for step in steps])).cpu() for level in steps[0]}
    weights = networks["ren"](tokenizer.reader_ids(captions)).sigmoid().tolist() if "ren" in networks else None

    def explain(row: int, tokens: list[int]) -> Explanation:
        names = [tokenizer.token_name(token) for token in tokens if token != tokenizer.padding]
        maps = {level: values[row, : len(names)] for level, values in attention.items()}
        return Explanation(tokenizer.text(tokens), names, maps, weights and weights[row][: len(names)])

    return [explain(row, tokens) for row, tokens in enumerate(captions.tolist())]
