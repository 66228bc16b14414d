"""Minimum-risk selection: the model's own samples stand in for the references that a caption will be scored against."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from captionrl.decoding.repeats import NO_RULE, RepeatRule
from captionrl.features import Features, Level, device_of, image_count
from captionrl.metrics.arrays import cast
from captionrl.metrics.cider import cider_d
from captionrl.metrics.ngrams import MAX_ORDER
from captionrl.networks.rows import ActiveCaptions, State, select
from captionrl.policies import Distribution, Policy
from captionrl.policies.sampling import unroll
from captionrl.text.special import SPECIAL_TOKENS

SAMPLES_AT_ONCE = 1024
WORD_PAIRS_AT_ONCE = 4_000_000


def fixed_samples(
    policy: Policy, features: Features, per_image: int, max_length: int, distribution: Distribution, seed: int
) -> Tensor:
    """(B, S, max_length) samples that follow from the image and the seed, whatever else is in the batch."""
    images, at_once = image_count(features), max(1, SAMPLES_AT_ONCE // per_image)
    samples = torch.full((images, per_image, max_length), policy.tokenizer.padding, device=device_of(features))
    for start in range(0, images, at_once):
        some = slice(start, start + at_once)
        part = {
            name: Level(vectors[some], mask if mask is None else mask[some])
            for name, (vectors, mask) in features.items()
        }
        tokens = _gumbel_samples(policy, part, per_image, max_length, distribution, seed)
        samples[some, :, : tokens.shape[1]] = tokens.unflatten(0, (-1, per_image))
    return samples


def _gumbel_samples(
    policy: Policy, features: Features, per_image: int, max_length: int, distribution: Distribution, seed: int
) -> Tensor:
    """Gumbel-max sampling, with the same noise for every image. Samples with the same prefix share a row.

    An inverse CDF has a boundary for every word, and the rounding of another batch size would push draws across them.
    """
    generator, vocabulary = torch.Generator().manual_seed(seed), policy.tokenizer.size
    memory, device = policy.encode(features), device_of(features)
    images = ActiveCaptions.at(torch.arange(image_count(features), device=device) * per_image, per_image)
    prefix_state = policy.start(memory, images)

    def next_words(rows: ActiveCaptions, words: Tensor, state: State) -> tuple[Tensor, State]:
        nonlocal prefix_state
        keys, prefix = (state[0] * vocabulary + words).unique(return_inverse=True)
        slots = torch.empty_like(keys).scatter_reduce_(0, prefix, rows.slot, "amin", include_self=False)
        parents = policy.reorder(prefix_state, keys // vocabulary)
        step = policy.step(memory, ActiveCaptions.at(slots, per_image), keys % vocabulary, parents)
        prefix_state = step.state
        noise = torch.rand(per_image, vocabulary, generator=generator).to(device).log_().neg_().log_()
        logits = policy.logits(step.output)
        if distribution.truncates:
            logits = logits.masked_fill(distribution.log_probs(logits).isinf(), -torch.inf)
        noise = noise.index_select(0, rows.slot % per_image)
        return logits.index_select(0, prefix).sub_(noise, alpha=distribution.temperature).max(1).indices, (prefix,)

    rows = ActiveCaptions.every(len(images), per_image, device)
    return unroll(next_words, select, policy.tokenizer, rows, (rows.image,), max_length)


@dataclass(frozen=True)
class RankIdf:
    """IDF from token ids alone, so that a checkpoint needs no table.

    A vocabulary is sorted by frequency, so by Zipf's law a word's IDF is about the log of its rank. An n-gram's is the
    sum over its words, up to that of the rarest word.
    """

    vocabulary: int

    def weights(self, words: Tensor, dtype: str) -> Tensor:
        rarity: Tensor = cast((words - len(SPECIAL_TOKENS) + 1).clamp_min(1), dtype).log()
        following = rarity.new_zeros(MAX_ORDER, *words.shape)
        for shift in range(MAX_ORDER):
            following[shift, : len(words) - shift] = rarity[shift:]
        return following.cumsum(0).clamp_max_(math.log(self.vocabulary))


def by_risk(searched: Tensor, samples: Tensor, policy: Policy, repeats: RepeatRule = NO_RULE) -> Tensor:
    """(B, K + S, T): the (B, K, T) searched captions and the (B, S, T) samples, best first. Ties go to the searched."""
    candidates, idf = torch.cat([searched, samples], 1), RankIdf(policy.shapes.vocabulary)
    words = map(policy.tokenizer.word_ids, candidates)
    gains = torch.stack([expected_cider(of_image, samples.shape[1], idf) for of_image in words])
    if repeats:  # a sample that breaks the rule still stands in for a reference, but is not chosen
        gains[repeats.is_broken(candidates.flatten(0, 1), policy.tokenizer.padding).view_as(gains)] = -torch.inf
    return candidates.take_along_dim(gains.argsort(dim=1, descending=True, stable=True)[..., None], 1)


def expected_cider(candidates: Tensor, samples: int, idf: RankIdf) -> Tensor:
    """(K,), the mean CIDEr-D of one image's (K, T) candidates against the other samples, which are the last ones."""
    candidates = candidates[:, : int(candidates.count_nonzero(1).max())]
    references = candidates[-samples:]
    distinct, place = candidates.unique(dim=0, return_inverse=True)
    parts = distinct.split(max(1, WORD_PAIRS_AT_ONCE // (samples * candidates.shape[1] ** 2)))
    means = torch.cat([cider_d(part, part.new_zeros(len(part)), references[None], idf) for part in parts])[place]
    own = cider_d(references, torch.arange(samples, device=candidates.device), references[:, None], idf)
    means[-samples:] = (means[-samples:] * samples - own) / (samples - 1)
    return means
