"""Each image's captions, at test settings."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from captionrl.decoding.beam import beam_search
from captionrl.decoding.risk import by_risk, fixed_samples
from captionrl.decoding.search import LookaheadSearch, PolicySearch
from captionrl.decoding.settings import DecodeSettings
from captionrl.features import Features
from captionrl.networks.base import evaluating
from captionrl.networks.embedding import EmbeddingNetwork
from captionrl.networks.rows import ActiveCaptions
from captionrl.policies import Distribution, Policy
from captionrl.policies.sampling import draw, unroll


def decode(
    policy: Policy, features: Features, settings: DecodeSettings, sentence_policy: EmbeddingNetwork | None = None
) -> Tensor:
    """(B, T) tokens, with dropout off. Lookahead needs a sentence policy."""
    return decode_candidates(policy, features, settings, sentence_policy)[:, 0]


@torch.no_grad()
def decode_candidates(
    policy: Policy, features: Features, settings: DecodeSettings, sentence_policy: EmbeddingNetwork | None = None
) -> Tensor:
    """(B, K, T), best first: one caption for each group of beams, and each sample of minimum risk."""
    limit, repeats, distribution = settings.max_length, settings.repeat_rule(), settings.distribution()
    assert limit is not None
    with evaluating(policy, sentence_policy), policy.generating():
        if settings.sample:
            return _draw_captions(PolicySearch(policy, features, repeats), limit, distribution)[:, None]
        if sentence_policy is None or settings.beta == 1:
            search = PolicySearch(policy, features, repeats)
        else:
            search = LookaheadSearch(policy, features, sentence_policy, settings.beta, repeats)
        if settings.beam_size == 1:
            searched = greedy_search(search, limit)[:, None]
        else:
            searched = beam_search(
                search, settings.beam_size, limit, settings.length_penalty, settings.beam_groups, settings.diversity
            )
        if not settings.risk_samples:
            return searched
        samples = fixed_samples(policy, features, settings.risk_samples, limit, distribution, settings.risk_seed)
        searched = F.pad(searched, (0, limit - searched.shape[2]), value=policy.tokenizer.padding)
        return by_risk(searched, samples, policy, repeats)


def greedy_search(search: PolicySearch, max_length: int) -> Tensor:
    def next_tokens(rows: ActiveCaptions, tokens: Tensor, state: Any) -> tuple[Tensor, Any]:
        best = search.best(rows, tokens, state, 1)
        return best.tokens[:, 0], best.state

    rows = ActiveCaptions.every(search.images, 1, search.device)
    return unroll(next_tokens, search.reorder, search.tokenizer, rows, search.start(rows), max_length)


def _draw_captions(search: PolicySearch, max_length: int, distribution: Distribution) -> Tensor:
    def next_tokens(rows: ActiveCaptions, tokens: Tensor, state: Any) -> tuple[Tensor, Any]:
        log_probs, state = search.log_probs(rows, tokens, state)
        return draw(distribution.truncate_((log_probs / distribution.temperature).softmax(1))), state

    rows = ActiveCaptions.every(search.images, 1, search.device)
    return unroll(next_tokens, search.reorder, search.tokenizer, rows, search.start(rows), max_length)
