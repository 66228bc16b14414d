"""What every decoder must do."""

import pytest
import torch
from torch.testing import assert_close

from captionrl.decoding import DecodeSettings, decode
from captionrl.networks.decoders import DECODERS
from captionrl.networks.embedding import EmbeddingNetwork
from captionrl.networks.rows import ActiveCaptions
from captionrl.policies import Distribution
from captionrl.text.special import BOS, EOS, PAD, UNK
from experiments.training.runner import train
from tests import parts
from tests.parts import A, B, C, D

pytestmark = pytest.mark.parametrize("name", DECODERS)
CAPTIONS = [[[A, B, EOS], [C, EOS]], [[EOS]], [[D, A, A, B, C], [B, EOS], [A, C, D, EOS]]]


def plain_log_probs(decoder, image, caption, smoothing=0.0, ban=True, temperature=1.0):
    """One caption, word by word, with nothing but autograd and log_softmax."""
    memory, rows = decoder.encode(parts.stacked([image])), ActiveCaptions.every(1, 1, torch.device("cpu"))
    state, result = decoder.start(memory, rows), []
    for last, word in zip([BOS, *caption], caption, strict=False):
        output, state, _ = decoder.step(memory, rows, torch.tensor([last]), state)
        logits = decoder.head(output)[0] / temperature
        if ban:
            logits = logits.index_fill(0, torch.tensor([PAD, BOS, UNK]), -torch.inf)
        result.append(-torch.nn.functional.cross_entropy(logits, torch.tensor(word), label_smoothing=smoothing))
    return torch.stack(result)


def assert_matches_plain(decoder, images, captions, log_probs, **options):
    weights, plain = torch.randn(log_probs.shape), torch.zeros(log_probs.shape)
    for i, image in enumerate(images):
        for j, caption in enumerate(captions[i]):
            plain[i, j, : len(caption)] = plain_log_probs(decoder, image, caption, **options)
    assert_close(log_probs, plain, atol=1e-5, rtol=1e-5)
    fast, slow = (parts.gradients((weights * values).sum(), decoder) for values in (log_probs, plain))
    assert_close(fast, slow, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"ban": False, "smoothing": 0.1}])
def test_scoring_a_padded_batch_equals_stepping_single_images(name, either_form, options):
    decoder, images = parts.decoder(name), parts.regions()
    log_probs = decoder.score(parts.stacked(images), parts.grouped(CAPTIONS), **options)
    assert_matches_plain(decoder, images, CAPTIONS, log_probs, **options)


def test_scheduled_sampling_reads_the_models_own_words(name, either_form):
    decoder, features = parts.decoder(name), parts.stacked(parts.regions((3,)))
    decoder.head.bias.data[D] = 30  # so that every draw is D
    given, read = parts.grouped([[[A, B, C]]]), parts.grouped([[[D, D, C]]])
    own = decoder.score(features, given, scheduled_sampling=1)[..., 2]
    assert_close(own, decoder.score(features, read)[..., 2])
    assert not torch.allclose(own, decoder.score(features, given)[..., 2], atol=1e-4, rtol=0)


@pytest.mark.parametrize("small", [False, True])
def test_samples_carry_their_plain_log_probabilities_and_gradients(name, either_form, small):
    decoder, images = parts.decoder(name, small=small), parts.regions()
    samples = decoder.sample(parts.stacked(images), 4, 5)
    assert len(samples.tokens.count_nonzero(-1).unique()) > 1  # some left the batch early
    assert_matches_plain(decoder, images, [parts.trimmed(image) for image in samples.tokens], samples.log_probs)


@pytest.mark.parametrize(("beam_size", "beta"), [(1, 1.0), (3, 1.0), (1, 0.4), (3, 0.4)])
def test_decoding_a_padded_batch_equals_single_images(name, beam_size, beta):
    decoder, images, guide = parts.decoder(name), parts.regions((3, 5, 2, 1, 4)), parts.judge(EmbeddingNetwork)
    settings = DecodeSettings(beam_size, beta, max_length=6)
    singles = [parts.trimmed(decode(decoder, parts.stacked([image]), settings, guide))[0] for image in images]
    assert parts.trimmed(decode(decoder, parts.stacked(images), settings, guide)) == singles


def test_greedy_ignores_dropout_and_leaves_it_on(name):
    decoder, features = parts.decoder(name, dropout=0.5), parts.stacked(parts.regions([3] * 8))
    without = decode(decoder, features, DecodeSettings(max_length=6))
    assert torch.equal(decode(decoder.train(), features, DecodeSettings(max_length=6)), without)
    assert all(module.training for module in decoder.modules())


def test_every_layer_learns_under_bf16_after_a_baseline(name, either_form):
    decoder, features = parts.decoder(name, dropout=0.1).train(), parts.stacked(parts.regions())
    with torch.autocast("cpu", torch.bfloat16):
        decode(decoder, features, DecodeSettings(max_length=5))
        loss = decoder.sample(features, 4, 5).log_probs.sum()
    for parameter, gradient in parts.gradients(loss, decoder).items():
        assert gradient.dtype == torch.float32 and gradient.isfinite().all() and gradient.any(), parameter


def test_bf16_gives_the_log_probabilities_and_gradients_of_fp32_up_to_rounding(name, either_form):
    decoder, features, weights = parts.decoder(name), parts.stacked(parts.regions()), torch.randn(3, 4, 5)
    with torch.autocast("cpu", torch.bfloat16):
        tokens, rounded = decoder.sample(features, 4, 5, Distribution(0.6))
    exact = decoder.score(features, tokens, Distribution(0.6))
    assert_close(rounded, exact, atol=0.15, rtol=0.05)
    losses = [(weights[..., : tokens.shape[2]] * values).sum() for values in (rounded, exact)]
    ours, theirs = (torch.cat([*map(torch.flatten, parts.gradients(loss, decoder).values())]) for loss in losses)
    assert (ours - theirs).norm() < 0.1 * theirs.norm()


@pytest.mark.slow
def test_it_learns_the_scenes(name, tiny):
    keys = {"decoder": name, "scene_count": 320, "batch_size": 16, "trainer.max_epochs": 14}
    keys |= {"decoder.dropout": 0.0, "optimiser.lr": 0.015, "trainer.check_val_every_n_epoch": 7}
    scores = train("pretrain-xe", tiny | keys)[0].result["val"]
    assert scores["CIDEr"] > 1.5
    assert scores["distinct"] > 0.3
