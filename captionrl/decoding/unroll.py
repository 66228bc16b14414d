"""The loop that writes captions word by word, for greedy decoding and for sampling."""

from collections.abc import Callable

import torch
from torch import Tensor

from captionrl.networks.rows import ActiveCaptions, State, select
from captionrl.text.special import BOS, EOS, PAD

NextWords = Callable[[ActiveCaptions, Tensor, State], tuple[Tensor, State]]


def unroll(next_words: NextWords, rows: ActiveCaptions, state: State, max_length: int) -> Tensor:
    """(N, T) tokens. A caption that ends has its EOS and then PAD; one that is cut off at the limit has no EOS."""
    tokens = torch.full((max_length, len(rows)), PAD, device=rows.slot.device)
    words = torch.full_like(rows.slot, BOS)
    for position in range(max_length):
        words, state = next_words(rows, words, state)
        tokens[position, rows.slot] = words
        live = (words != EOS).nonzero()[:, 0]
        if len(live) == 0:
            break
        if len(live) < len(rows):
            rows, words, state = rows[live], words[live], select(state, live)
    return tokens[: position + 1].T.contiguous()
