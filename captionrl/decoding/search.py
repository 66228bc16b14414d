"""What greedy and beam search maximise: the word policy alone, or with MLPR's lookahead (Eq. 9)."""

from typing import NamedTuple

import torch
from torch import Tensor

from captionrl.features import Features, device_of, image_count
from captionrl.networks.decoders import Decoder
from captionrl.networks.embedding import EmbeddingNetwork
from captionrl.networks.rows import ActiveCaptions, State, select

WORDS_AT_ONCE = 4096  # bounds lookahead's memory when a small β leaves most of the vocabulary in the running


class Choices(NamedTuple):
    scores: Tensor  # (N, k), best first
    words: Tensor  # (N, k)
    state: State


class PolicySearch:
    """Scores a word by log π."""

    ceiling = 0.0  # no word scores more

    def __init__(self, decoder: Decoder, features: Features) -> None:
        self.decoder, self.memory = decoder, decoder.encode(features)
        self.images, self.device = image_count(features), device_of(features)

    def start(self, rows: ActiveCaptions) -> State:
        return self.decoder.start(self.memory, rows)

    def log_probs(self, rows: ActiveCaptions, words: Tensor, state: State) -> tuple[Tensor, State]:
        step = self.decoder.step(self.memory, rows, words, state)
        return self.decoder.head.logits(step.output).log_softmax(1), step.state

    def best(self, rows: ActiveCaptions, words: Tensor, state: State, k: int) -> Choices:
        """Each row's k best next words."""
        log_probs, state = self.log_probs(rows, words, state)
        return Choices(*top(log_probs, k), state)


class LookaheadSearch(PolicySearch):
    """Scores a word by β·log π(w) + (1 − β)·c(prefix + w)."""

    def __init__(self, decoder: Decoder, features: Features, sentence_policy: EmbeddingNetwork, beta: float) -> None:
        super().__init__(decoder, features)
        self.sentence_policy, self.beta, self.ceiling = sentence_policy, beta, 1 - beta
        self.embedded_images = sentence_policy.embed_images(features)

    def start(self, rows: ActiveCaptions) -> State:
        return *super().start(rows), *self.sentence_policy.reader.lstm.zeros(len(rows))

    def best(self, rows: ActiveCaptions, words: Tensor, state: State, k: int) -> Choices:
        log_probs, policy_state = self.log_probs(rows, words, state[:-2])
        prefix = self.sentence_policy.reader.step(words, state[-2:])
        weighted = log_probs.mul_(self.beta).nan_to_num_(-torch.inf, neginf=-torch.inf)  # at β = 0, a ban stays a ban
        scores = torch.full_like(weighted, -torch.inf)

        def score(row: Tensor, word: Tensor) -> None:
            for some, candidates in zip(row.split(WORDS_AT_ONCE), word.split(WORDS_AT_ONCE), strict=True):
                hidden, _ = self.sentence_policy.reader.step(candidates, select(prefix, some))
                fit = (self.sentence_policy.embed_states(hidden) * self.embedded_images[rows.image[some]]).sum(1)
                scores[some, candidates] = weighted[some, candidates] + (1 - self.beta) * fit

        # A cosine is at most 1, so the k likeliest words set a bar that most of the vocabulary cannot reach.
        _, likeliest = top(weighted, k)
        score(torch.arange(len(rows), device=self.device).repeat_interleave(likeliest.shape[1]), likeliest.flatten())
        bar = scores.gather(1, likeliest).amin(1, keepdim=True)
        score(*(weighted > bar - self.ceiling).scatter_(1, likeliest, False).nonzero(as_tuple=True))
        return Choices(*top(scores, k), (*policy_state, *prefix))


def top(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    return scores.max(1, keepdim=True) if k == 1 else scores.topk(min(k, scores.shape[1]))
