"""What greedy and beam search maximise: the policy's log-probability alone, or with MLPR's lookahead (Eq. 9)."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from captionrl.decoding.repeats import NO_RULE, History, RepeatRule
from captionrl.features import Features, device_of, image_count
from captionrl.networks.embedding import EmbeddingNetwork
from captionrl.networks.rows import ActiveCaptions, State, select
from captionrl.policies import Policy
from captionrl.text.special import BOS

TOKENS_AT_ONCE = 4096  # bounds lookahead's memory when a small β leaves most of the vocabulary able to win
SHORTLIST = 32


class Choices(NamedTuple):
    scores: Tensor  # (N, k), best first
    tokens: Tensor  # (N, k)
    state: Any


class SearchState(NamedTuple):
    policy: Any
    history: History | None  # from the first step on, if repeats are banned


class PolicySearch:
    """Scores a token by log π."""

    highest_score = 0.0  # that any token can get

    def __init__(self, policy: Policy, features: Features, repeats: RepeatRule = NO_RULE) -> None:
        self.policy, self.tokenizer, self.memory = policy, policy.tokenizer, policy.encode(features)
        self.images, self.device, self.repeats = image_count(features), device_of(features), repeats

    def start(self, rows: ActiveCaptions) -> Any:
        return SearchState(self.policy.start(self.memory, rows), None)

    def reorder(self, state: Any, index: Tensor) -> Any:
        return SearchState(self.policy.reorder(state.policy, index), state.history and state.history.of_rows(index))

    def log_probs(self, rows: ActiveCaptions, tokens: Tensor, state: SearchState) -> tuple[Tensor, SearchState]:
        step = self.policy.step(self.memory, rows, tokens, state.policy)
        log_probs = self.policy.logits(step.output).log_softmax(1)
        if not self.repeats:
            return log_probs, SearchState(step.state, None)
        history = state.history.extended(tokens) if state.history else History.empty(len(tokens), tokens.device)
        return self.repeats.ban_(log_probs, history), SearchState(step.state, history)

    def best(self, rows: ActiveCaptions, tokens: Tensor, state: Any, k: int) -> Choices:
        """Each row's k best next tokens."""
        log_probs, state = self.log_probs(rows, tokens, state)
        return Choices(*top(log_probs, k), state)


class LookaheadState(NamedTuple):
    policy: Any
    reader: State  # the sentence policy's, before the last token
    at_start: bool


class LookaheadSearch(PolicySearch):
    """Scores a token by β·log π(w) + (1 − β)·c(prefix + w)."""

    def __init__(
        self,
        policy: Policy,
        features: Features,
        sentence_policy: EmbeddingNetwork,
        beta: float,
        repeats: RepeatRule = NO_RULE,
    ) -> None:
        super().__init__(policy, features, repeats)
        self.sentence_policy, self.beta, self.highest_score = sentence_policy, beta, 1 - beta
        self.embedded_images = sentence_policy.embed_images(features)

    def start(self, rows: ActiveCaptions) -> LookaheadState:
        return LookaheadState(super().start(rows), self.sentence_policy.reader.lstm.zeros(len(rows)), at_start=True)

    def reorder(self, state: LookaheadState, index: Tensor) -> LookaheadState:
        return LookaheadState(super().reorder(state.policy, index), select(state.reader, index), state.at_start)

    def best(self, rows: ActiveCaptions, tokens: Tensor, state: LookaheadState, k: int) -> Choices:
        weighted, state = self._read(rows, tokens, state)
        scores = torch.full_like(weighted, -torch.inf)

        def score(row: Tensor, token: Tensor) -> None:
            for part, candidates in zip(row.split(TOKENS_AT_ONCE), token.split(TOKENS_AT_ONCE), strict=True):
                scores[part, candidates] = weighted[part, candidates] + self._look_ahead(rows, state, part, candidates)

        # Score the k likeliest tokens first. A cosine is at most 1, so most others cannot beat them and are skipped.
        _, likeliest = top(weighted, k)
        score(*_pairs(likeliest))
        to_beat = scores.gather(1, likeliest).amin(1, keepdim=True)
        score(*(weighted > to_beat - self.highest_score).scatter_(1, likeliest, False).nonzero(as_tuple=True))
        return Choices(*top(scores, k), state)

    def _read(self, rows: ActiveCaptions, tokens: Tensor, state: LookaheadState) -> tuple[Tensor, LookaheadState]:
        """β·log π of each next token, and both networks' states after `tokens`."""
        log_probs, policy_state = self.log_probs(rows, tokens, state.policy)
        words = torch.full_like(tokens, BOS) if state.at_start else self.tokenizer.reader_ids(tokens)
        prefix = self.sentence_policy.reader.step(words, state.reader)
        weighted = log_probs.mul_(self.beta).nan_to_num_(-torch.inf, neginf=-torch.inf)  # at β = 0, a ban stays a ban
        return weighted, LookaheadState(policy_state, prefix, at_start=False)

    def _look_ahead(self, rows: ActiveCaptions, state: LookaheadState, row: Tensor, token: Tensor) -> Tensor:
        """(1 − β)·c(prefix + token), for pairs of a row and a token."""
        hidden, _ = self.sentence_policy.reader.step(self.tokenizer.reader_ids(token), select(state.reader, row))
        cosine = (self.sentence_policy.embed_states(hidden) * self.embedded_images[rows.image[row]]).sum(1)
        return (1 - self.beta) * cosine


class ShortlistSearch(LookaheadSearch):
    """Lookahead with fixed shapes: it scores only the likeliest tokens, and notes where another could have won."""

    def start(self, rows: ActiveCaptions) -> LookaheadState:
        self.is_exact = torch.ones_like(rows.slot, dtype=torch.bool)
        return super().start(rows)

    def best(self, rows: ActiveCaptions, tokens: Tensor, state: LookaheadState, k: int) -> Choices:
        weighted, state = self._read(rows, tokens, state)
        likeliest, shortlist = top(weighted, SHORTLIST)
        scores, places = top(likeliest + self._look_ahead(rows, state, *_pairs(shortlist)).view_as(likeliest), k)
        if weighted.shape[1] > SHORTLIST:
            has_ended = tokens == self.tokenizer.end_token
            self.is_exact &= has_ended | (likeliest[:, -1] + self.highest_score <= scores[:, -1])
        return Choices(scores, shortlist.gather(1, places), state)


def _pairs(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Each entry of (N, k) tokens, after its row."""
    return torch.arange(tokens.numel(), device=tokens.device) // tokens.shape[1], tokens.flatten()


def top(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    return scores.max(1, keepdim=True) if k == 1 else scores.topk(min(k, scores.shape[1]))
