"""Temperature, top-k and top-p: what is drawn, and what is scored."""

import pytest
import torch
import transformers
from torch.testing import assert_close

from captionrl.errors import UserError
from captionrl.policies import Distribution, Policy
from tests import parts

CASES = [Distribution(0.6), Distribution(top_k=3), Distribution(top_p=0.7), Distribution(1.5, 4, 0.8)]


@pytest.mark.parametrize("distribution", [*CASES, Distribution(top_k=500, top_p=1), Distribution(top_p=0.01)])
def test_it_is_the_distribution_that_transformers_samples_from(distribution):
    logits = 2 * torch.randn(200, 30, generator=torch.Generator().manual_seed(0))
    theirs = transformers.TemperatureLogitsWarper(float(distribution.temperature))(None, logits)
    theirs = transformers.TopKLogitsWarper(distribution.top_k or 30)(None, theirs)
    theirs = transformers.TopPLogitsWarper(distribution.top_p or 1.0)(None, theirs)
    assert_close(distribution.log_probs(logits), theirs.log_softmax(1))
    assert_close(distribution.truncate_((logits / distribution.temperature).softmax(1)), theirs.softmax(1))


def test_a_token_that_is_scored_is_not_cut_and_ties_stay():
    logits = torch.tensor([[0.4, 0.2, 0.2, 0.15, 0.05]]).log()
    kept = Distribution(top_k=2).log_probs(logits, given=torch.tensor([4])).exp()
    assert_close(kept, torch.tensor([[0.4, 0.2, 0.2, 0, 0.05]]) / 0.85)


@pytest.mark.parametrize("distribution", CASES)
@pytest.mark.parametrize("sample", ["tuned", "plain"])
def test_samples_are_drawn_from_it_and_scored_under_it(distribution, sample):
    torch.manual_seed(0)
    decoder, features = parts.decoder("attention", 12), parts.batch([[[parts.A]]]).features
    decoder.head.weight.data.div_(4)
    sampler = type(decoder).sample if sample == "tuned" else Policy.sample
    samples = sampler(decoder, features, 4000, 2, distribution)
    assert_close(samples.log_probs, decoder.score(features, samples.tokens, distribution))
    assert_close(samples.log_probs, Policy.score(decoder, features, samples.tokens, distribution))
    words, place, counts = samples.tokens[0, :, 0].unique(return_inverse=True, return_counts=True)
    assert_close(counts[place] / 4000, samples.log_probs[0, :, 0].exp(), atol=0.025, rtol=0, check_dtype=False)
    assert len(words) <= (distribution.top_k or 12)


@pytest.mark.parametrize("keys", [{"top_k": 0}, {"top_p": 0}, {"top_p": 90}, {"temperature": 0}])
def test_an_empty_distribution_is_refused(keys):
    with pytest.raises(UserError, match=next(iter(keys))):
        Distribution(**keys)
