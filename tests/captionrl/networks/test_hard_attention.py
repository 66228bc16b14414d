"""Hard attention's gradient, against exact enumeration of its regions."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from captionrl.networks.decoders import base as word_decoder
from captionrl.networks.decoders import hard_attention
from captionrl.networks.rows import ActiveCaptions
from captionrl.text.special import BOS, EOS
from tests import parts
from tests.parts import A

CAPTION = [A, EOS]


@pytest.mark.parametrize("method", ["xe", "rl"])
def test_the_expected_gradient_is_exact(monkeypatch, method):
    decoder, features = parts.decoder("hard-attention").train(), parts.stacked(parts.regions([3]))
    monkeypatch.setattr(hard_attention, "SOFT_SHARE", 0)

    def force(regions):
        noise = itertools.cycle(torch.ones(3).index_fill(0, torch.tensor(region), 1e-9) for region in regions)
        words = iter(CAPTION)
        monkeypatch.setattr(torch.Tensor, "exponential_", lambda tensor: tensor.copy_(next(noise)))
        monkeypatch.setattr(word_decoder, "draw", lambda *_: torch.tensor([next(words)]))

    def plain(regions):
        """The chance of these regions, and the caption's log-probability given them."""
        force(regions)
        memory, rows = decoder.encode(features), ActiveCaptions.every(1, 1, torch.device("cpu"))
        state, chance, log_prob = decoder.start(memory, rows), 1, 0
        for last, word, region in zip([BOS, A], CAPTION, regions, strict=True):
            chance = chance * decoder.attention.weights(memory, rows, state[0])[0, region]
            output, state, _ = decoder.step(memory, rows, torch.tensor([last]), state)
            log_prob = (
                log_prob
                + (decoder.head(output)[0] + decoder.head.ban.nan_to_num(neginf=-1e4) * (method == "rl")).log_softmax(
                    0
                )[word]
            )
        return chance, log_prob

    def gradient(value):
        return torch.cat([part.flatten() for part in parts.gradients(value, decoder).values()])

    expected, objective = 0, 0
    for regions in itertools.product(range(3), repeat=2):
        chance, log_prob = plain(regions)
        force(regions)
        if method == "xe":  # the paper's lower bound
            objective = objective + chance * log_prob
            expected += chance.detach() * gradient(decoder.score_references(features, parts.grouped([[CAPTION]])).sum())
        else:  # a reward of 1 for this caption
            objective = objective + chance * log_prob.exp()
            expected += (chance * log_prob.exp()).detach() * gradient(decoder.sample(features, 1, 2).log_probs.sum())
    assert_close(expected, gradient(objective), atol=1e-6, rtol=1e-3)
