"""Each image's captions, at test settings."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from captionrl.decoding.beam import beam_search
from captionrl.decoding.repeats import RepeatRule
from captionrl.decoding.risk import by_risk, fixed_samples
from captionrl.decoding.search import LookaheadSearch, PolicySearch, ShortlistSearch
from captionrl.decoding.settings import DecodeSettings
from captionrl.features import Features, device_of
from captionrl.networks.base import evaluating
from captionrl.networks.embedding import EmbeddingNetwork
from captionrl.networks.rows import ActiveCaptions
from captionrl.policies import Distribution, Policy
from captionrl.policies.sampling import draw, unroll, unroll_fixed
from captionrl.runtime.cuda_graphs import replayed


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
        searching = policy, features, None if settings.beta == 1 else sentence_policy, settings.beta, repeats
        if settings.beam_size == 1:
            searched = _greedy(*searching, limit)[:, None]
        else:
            options = settings.length_penalty, settings.beam_groups, settings.diversity, settings.refill_beams
            searched = beam_search(_search(*searching), settings.beam_size, limit, *options)
        if not settings.risk_samples:
            return searched
        samples = fixed_samples(policy, features, settings.risk_samples, limit, distribution, settings.risk_seed)
        searched = F.pad(searched, (0, limit - searched.shape[2]), value=policy.tokenizer.padding)
        return by_risk(searched, samples, policy, repeats)


def _search(
    policy: Policy, features: Features, sentence_policy: EmbeddingNetwork | None, beta: float, repeats: RepeatRule
) -> PolicySearch:
    if sentence_policy is None:
        return PolicySearch(policy, features, repeats)
    return LookaheadSearch(policy, features, sentence_policy, beta, repeats)


def _greedy(
    policy: Policy,
    features: Features,
    sentence_policy: EmbeddingNetwork | None,
    beta: float,
    repeats: RepeatRule,
    max_length: int,
) -> Tensor:
    if policy.has_fixed_shapes(device_of(features), max_length):
        if sentence_policy is None:
            return replayed(_greedy_fixed, policy, features, repeats, max_length)
        tokens, is_exact = replayed(_greedy_shortlisted, policy, features, sentence_policy, beta, repeats, max_length)
        if is_exact:
            return tokens
    return greedy_search(_search(policy, features, sentence_policy, beta, repeats), max_length)


def _greedy_fixed(policy: Policy, features: Features, repeats: RepeatRule, max_length: int) -> Tensor:
    return greedy_search(PolicySearch(policy, features, repeats), max_length, fixed_shapes=True)


def _greedy_shortlisted(
    policy: Policy,
    features: Features,
    sentence_policy: EmbeddingNetwork,
    beta: float,
    repeats: RepeatRule,
    max_length: int,
) -> tuple[Tensor, Tensor]:
    """The tokens, and whether a search of the whole vocabulary is sure to give the same."""
    search = ShortlistSearch(policy, features, sentence_policy, beta, repeats)
    return greedy_search(search, max_length, fixed_shapes=True), search.is_exact.all()


def greedy_search(search: PolicySearch, max_length: int, fixed_shapes: bool = False) -> Tensor:
    def next_tokens(rows: ActiveCaptions, tokens: Tensor, state: Any) -> tuple[Tensor, Any]:
        best = search.best(rows, tokens, state, 1)
        return best.tokens[:, 0], best.state

    rows = ActiveCaptions.every(search.images, 1, search.device)
    if fixed_shapes:
        return unroll_fixed(next_tokens, search.tokenizer, rows, search.start(rows), max_length)
    return unroll(next_tokens, search.reorder, search.tokenizer, rows, search.start(rows), max_length)


def _draw_captions(search: PolicySearch, max_length: int, distribution: Distribution) -> Tensor:
    def next_tokens(rows: ActiveCaptions, tokens: Tensor, state: Any) -> tuple[Tensor, Any]:
        log_probs, state = search.log_probs(rows, tokens, state)
        return draw(distribution.truncate_((log_probs / distribution.temperature).softmax(1))), state

    rows = ActiveCaptions.every(search.images, 1, search.device)
    return unroll(next_tokens, search.reorder, search.tokenizer, rows, search.start(rows), max_length)
