"""A GPU's form of each step gives the CPU's results, with shapes that do not depend on the values."""

import pytest
import torch
from torch.testing import assert_close

from captionrl.decoding import DecodeSettings, decode, search
from captionrl.networks.decoders import DECODERS
from captionrl.networks.embedding import EmbeddingNetwork
from captionrl.networks.ren import RevaluationNetwork
from captionrl.policies import Distribution
from captionrl.text.special import EOS
from tests import parts
from tests.captionrl.networks.test_decoders import CAPTIONS


@pytest.fixture
def in_both_forms(request):
    def run(work):
        packed = work()
        request.getfixturevalue("fixed_shapes")
        return packed, work()

    return run


@pytest.mark.parametrize("shortlist", [1, 3, 32])  # the first two are too short for some words
@pytest.mark.parametrize("name", ["attention", "transformer"])
@pytest.mark.slow
def test_greedy_search_and_lookahead_give_the_same_captions(name, shortlist, in_both_forms, monkeypatch):
    monkeypatch.setattr(search, "SHORTLIST", shortlist)
    decoder, images, guide = parts.decoder(name), parts.regions([3, 5, 2] * 6), parts.judge(EmbeddingNetwork)
    settings = [DecodeSettings(1, beta, max_length=6, allow_doubling=False) for beta in (1, 0.8, 0.3, 0)]
    packed, fixed = in_both_forms(
        lambda: [parts.trimmed(decode(decoder, parts.stacked([image]), s, guide)) for s in settings for image in images]
    )
    assert packed == fixed
    assert packed[: len(images)] != packed[-len(images) :]


def test_the_caption_readers_give_the_same_values_and_gradients(in_both_forms):
    guide, ren = parts.judge(EmbeddingNetwork), parts.judge(RevaluationNetwork)
    features, captions = parts.stacked(parts.regions()), parts.grouped([[c[0], c[-1]] for c in CAPTIONS])

    def work():
        values = [guide.similarity(features, captions), guide.prefix_similarity(features, captions), ren(captions)]
        networks = guide, guide, ren
        return values, [parts.gradients(v.square().sum(), n) for v, n in zip(values, networks, strict=True)]

    assert_close(*in_both_forms(work), atol=1e-4, rtol=1e-4)


def test_a_cut_distribution_gives_the_same_scores_and_gradients(in_both_forms):
    decoder, features = parts.decoder("topdown"), parts.stacked(parts.regions())
    distribution = Distribution(0.7, top_k=3, top_p=0.9)

    def work():
        log_probs = decoder.score(features, parts.grouped(CAPTIONS), distribution)
        return log_probs, parts.gradients(log_probs.sum(), decoder)

    assert_close(*in_both_forms(work), atol=1e-4, rtol=1e-4)


def test_no_softmax_is_kept_for_the_backward_pass(fixed_shapes):
    decoder, kept = parts.decoder("cnn-rnn", 1001), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.shape) or tensor, lambda t: t):
        decoder.sample(parts.stacked(parts.regions()), 4, 5)
    assert kept and not [shape for shape in kept if len(shape) == 2 and shape[1] >= 1001]


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.slow
def test_sampling_compiles_without_a_graph_break(name, fixed_shapes):
    decoder, features = parts.decoder(name, dropout=0.1).train(), parts.stacked(parts.regions())
    torch.compiler.reset()
    samples = torch.compile(decoder.sample, fullgraph=True, backend="eager")(features, 4, 2)
    assert samples.tokens.shape == (3, 4, 2) and not samples.tokens[samples.tokens[..., 0] == EOS][:, 1].any()
    assert all(gradient.any() for gradient in parts.gradients(samples.log_probs.sum(), decoder).values())
