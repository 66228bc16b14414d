"""Keeping a caption from saying the same thing again, by banning the token that would complete the repeat."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class History(NamedTuple):
    tokens: Tensor  # (N, t), each row's caption so far
    matches: Tensor  # (N, t): how many tokens just before this place equal the caption's last ones

    @classmethod
    def empty(cls, rows: int, device: torch.device) -> History:
        return cls(*torch.zeros(2, rows, 0, dtype=torch.long, device=device))

    def extended(self, tokens: Tensor) -> History:
        longer = (self.matches + 1) * (self.tokens == tokens[:, None])
        return History(torch.cat([self.tokens, tokens[:, None]], 1), F.pad(longer, (1, 0)))

    def of_rows(self, index: Tensor) -> History:
        return History(self.tokens[index], self.matches[index])


@dataclass(frozen=True)
class RepeatRule:
    ngram: int | None  # no n-gram of this size occurs twice
    in_a_row: bool  # no token or phrase directly follows itself

    def __bool__(self) -> bool:
        return bool(self.ngram) or self.in_a_row

    def ban_(self, scores: Tensor, history: History) -> Tensor:
        """Sets the (N, V) scores of the tokens that would break the rule to −∞."""
        penalties = torch.where(self._would_repeat(history), -torch.inf, 0.0)
        return scores.scatter_add_(1, history.tokens, penalties.to(scores.dtype))

    def is_broken(self, captions: Tensor, padding: int) -> Tensor:
        """(N,), for (N, T) captions."""
        history = History.empty(len(captions), captions.device)
        broken = torch.zeros(len(captions), dtype=torch.bool, device=captions.device)
        for tokens in captions.T:
            broken |= (self._would_repeat(history) & (history.tokens == tokens[:, None])).any(1) & (tokens != padding)
            history = history.extended(tokens)
        return broken

    def _would_repeat(self, history: History) -> Tensor:
        """(N, t): whether the token at each place, said next, would complete a repeat."""
        repeated, length = history.matches + 1, history.tokens.shape[1]  # the length of the phrase that it would repeat
        distance = torch.arange(length, 0, -1, device=repeated.device)
        return (repeated >= (self.ngram or length + 1)) | ((repeated >= distance) & self.in_a_row)


NO_RULE = RepeatRule(None, in_a_row=False)
