"""Writing captions token by token, for greedy decoding and for sampling."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from captionrl.networks.rows import ActiveCaptions
from captionrl.policies.tokenizer import Tokenizer

type NextTokens = Callable[[ActiveCaptions, Tensor, Any], tuple[Tensor, Any]]  # also takes and returns the state
type Reorder = Callable[[Any, Tensor], Any]


class Samples(NamedTuple):
    tokens: Tensor  # (B, S, T)
    log_probs: Tensor  # (B, S, T), with their gradient; 0 for padding


def unroll(
    next_tokens: NextTokens, reorder: Reorder, tokenizer: Tokenizer, rows: ActiveCaptions, state: Any, max_length: int
) -> Tensor:
    """(N, T) tokens. A caption leaves the batch after its end token. One that is cut off at the limit has none."""
    captions = torch.full((max_length, len(rows)), tokenizer.padding, device=rows.slot.device)
    tokens = torch.full_like(rows.slot, tokenizer.start_token)
    for position in range(max_length):
        tokens, state = next_tokens(rows, tokens, state)
        captions[position, rows.slot] = tokens
        unfinished = (tokens != tokenizer.end_token).nonzero()[:, 0]
        if len(unfinished) == 0:
            break
        if len(unfinished) < len(rows):
            rows, tokens, state = rows[unfinished], tokens[unfinished], reorder(state, unfinished)
    return captions[: position + 1].T.contiguous()


def unroll_fixed(
    next_tokens: NextTokens, tokenizer: Tokenizer, rows: ActiveCaptions, state: Any, max_length: int
) -> Tensor:
    """The same with fixed shapes, as (N, max_length). A caption that has ended goes on reading its end token."""
    tokens, columns = torch.full_like(rows.slot, tokenizer.start_token), []
    has_ended = torch.zeros_like(tokens, dtype=torch.bool)
    for _ in range(max_length):
        tokens, state = next_tokens(rows, tokens, state)
        columns.append(tokens.masked_fill(has_ended, tokenizer.padding))
        tokens = tokens.masked_fill(has_ended, tokenizer.end_token)
        has_ended = tokens == tokenizer.end_token
    return torch.stack(columns, 1)


def padded_samples(tokens: Tensor, padding: int, log_probs: Tensor, per_image: int) -> Samples:
    """From `unroll`'s (N, T) tokens, and the log-probabilities of its steps, one step after another."""
    if len(log_probs) == tokens.numel():  # no caption left the batch
        padded = log_probs.view(tokens.T.shape).T.masked_fill(tokens == padding, 0)
    else:
        position, slot = tokens.T.ne(padding).nonzero(as_tuple=True)
        padded = log_probs.new_zeros(tokens.shape).index_put((slot, position), log_probs)
    return Samples(tokens.unflatten(0, (-1, per_image)), padded.unflatten(0, (-1, per_image)))


def common_uniforms(rows: ActiveCaptions, max_length: int) -> Iterator[Tensor]:
    """For each step, a random number for each caption, to be picked by `rows.slot`.

    A caption's numbers then do not depend on when the others end. So two similar models with one seed draw mostly the
    same captions, which takes noise out of their comparison.
    """
    return iter(torch.rand(max_length, len(rows), dtype=torch.float32, device=rows.slot.device))


def draw(probabilities: Tensor, uniform: Tensor | None = None) -> Tensor:
    """One index per row, by inverse CDF. `multinomial` would draw a random number for every word of the vocabulary."""
    # In half precision, a running sum near 1 is too coarse to tell one rare word from the next.
    cumulative = probabilities.cumsum(1, dtype=torch.promote_types(probabilities.dtype, torch.float32))
    if uniform is None:
        uniform = torch.rand(len(cumulative), dtype=torch.float32, device=cumulative.device)
    drawn = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)
    return drawn[:, 0].clamp_max(cumulative.shape[1] - 1)
