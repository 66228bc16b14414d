"""REN's exact gradient."""

import torch
from torch.testing import assert_close

from captionrl.text.special import EOS
from lightning_modules.rl.credit_settings import RenSettings
from lightning_modules.rl.ren import normalised
from tests import parts
from tests.lightning_modules.test_gradients import Toy
from tests.parts import A, B

SAMPLES = [[A, B], [B, EOS]]


def test_its_gradient_is_that_of_the_expected_reward_after_the_update(monkeypatch):
    """Here the policy has just moved along the true gradient, which in training its recent steps only estimate."""
    torch.set_default_dtype(torch.float64)
    try:
        toy = Toy(monkeypatch, baseline="leave-one-out", samples=2, ren=RenSettings(shrinkage=0), sample_dropout=False)
        ren, weights = toy.module.networks["ren"], list(toy.decoder.parameters())
        uphill = -toy.true_gradient()
        torch.nn.utils.vector_to_parameters(torch.nn.utils.parameters_to_vector(weights) + 1e-5 * uphill, weights)
        ours = parts.gradients(toy.step(*SAMPLES)["loss"], ren)

        tokens, worth = parts.grouped([SAMPLES]), toy.reward(SAMPLES)
        slopes = torch.tensor(
            [
                [uphill @ toy.gradient(toy.decoder.score(toy.batch.features, tokens)[0, s, t]) for t in range(2)]
                for s in range(2)
            ]
        )
        gain = (normalised(ren(tokens).sigmoid(), tokens != 0) * (worth - worth.flip(0))[:, None] * slopes).sum()
        true = parts.gradients(-gain, ren)
    finally:
        torch.set_default_dtype(torch.float32)
    ours, true = (torch.cat([part.flatten() for part in each.values()]) for each in (ours, true))
    assert true.norm() > 0
    assert_close(ours / ours.norm(), true / true.norm(), atol=1e-3, rtol=0)


def test_words_get_their_normalised_weights_and_the_average_trails_the_policy(monkeypatch):
    toy = Toy(monkeypatch, baseline="none", samples=2, ren=RenSettings(decay=0.75))
    tokens, part = parts.grouped([[[A, B], [EOS]]]), toy.module.credit.parts[-1]
    raw = toy.module.networks["ren"](tokens).sigmoid().detach()[0, 0]
    weights = torch.stack([2 * raw / raw.sum(), torch.tensor([1.0, 0])]) * toy.reward([[A, B], [EOS]])[:, None]
    expected = -(weights * toy.decoder.score(toy.batch.features, tokens)).sum() / 2
    assert_close(toy.gradient(toy.step([A, B], [EOS])["loss"]), toy.gradient(expected))
    before = toy.decoder.head.bias.clone()
    toy.decoder.head.bias.data += 4
    part.after_update(None)
    assert_close(part.trailing.head.bias, before + 1)
