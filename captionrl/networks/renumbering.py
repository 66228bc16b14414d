"""Carries a network's weights over to another vocabulary."""

import math
from collections.abc import Mapping
from itertools import count

import torch
from torch import Tensor, nn

from captionrl.networks.stepwise import StepEmbedding
from captionrl.networks.word_head import WordHead
from captionrl.text.special import SPECIAL_TOKENS, UNK
from captionrl.text.vocabulary import Vocabulary


def renumbered(
    weights: Mapping[str, Tensor], network: nn.Module, old: Vocabulary, new: Vocabulary
) -> dict[str, Tensor]:
    """Known words keep their weights. New ones were UNK until now, so they take its weights and share its odds."""
    old_ids = dict(zip(old.words, count(len(SPECIAL_TOKENS))))
    sources = torch.tensor([*range(len(SPECIAL_TOKENS)), *(old_ids.get(word, UNK) for word in new.words)])
    was_unknown, weights = sources == UNK, dict(weights)
    for name, layer in network.named_modules():
        if isinstance(layer, StepEmbedding | WordHead):
            weights[f"{name}.weight"] = weights[f"{name}.weight"][sources]
        if isinstance(layer, WordHead):
            weights[f"{name}.bias"] = weights[f"{name}.bias"][sources] - was_unknown * math.log(was_unknown.sum())
    return weights
