"""The training steps' own gradients, against exact enumeration of all captions over the words a, b and EOS."""

import itertools
from types import SimpleNamespace

import pytest
import pytorch_lightning as pl
import torch
from torch.testing import assert_close

from captionrl.checkpoint import Checkpoint
from captionrl.decoding import DecodeSettings, decode
from captionrl.encoders import EncoderSpec
from captionrl.errors import UserError
from captionrl.networks.decoders import base as word_decoder
from captionrl.networks.embedding import EmbeddingNetwork
from captionrl.networks.ren import RevaluationNetwork
from captionrl.networks.rows import ActiveCaptions
from captionrl.policies import Distribution
from captionrl.text.special import BOS, EOS
from captionrl.text.vocabulary import Vocabulary
from lightning_modules.rl.credit_settings import RenSettings, SentencePolicySettings
from lightning_modules.rl.module import RlModule
from lightning_modules.rl.settings import RlSettings
from lightning_modules.xe import XeModule, XeSettings
from rewards.learned import VisionLanguageReward
from rewards.mix import RewardMix, Term
from rewards.registry import RewardSettings
from tests import parts
from tests.captionrl.networks.test_decoders import plain_log_probs
from tests.parts import A, B

VOCABULARY = Vocabulary(["a", "b"])
CAPTIONS = [[EOS], *([first, second] for first in (A, B) for second in (A, B, EOS))]  # those of two words are cut off
WORTH = {"": 0.1, "a": 0.9, "b": 0.3, "a a": 0.0, "a b": 1.5, "b a": 0.6, "b b": 0.2}


def language(rollout):
    return [WORTH[caption] for caption in rollout.captions]


def by_word(rollout):
    return [[{"a": 0.4, "b": -1.0}[word] * (1 + place) for place, word in enumerate(words)] for words in rollout.words]


def attached(module):
    module.trainer = pl.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    return module


class Toy:
    def __init__(self, monkeypatch, weight=0.0, reward=language, **settings):
        self.monkeypatch, self.batch = monkeypatch, parts.batch([[[A, EOS]]])
        self.settings, self.decoder = RlSettings(**{"samples": 1} | settings), parts.decoder("attention", 6)
        self.decoder.head.weight.data.div_(4)
        networks = {"decoder": self.decoder}
        if self.settings.sentence_policy:
            networks["sentence_policy"] = parts.judge(EmbeddingNetwork, 6, width=3)
        if self.settings.ren:
            networks["ren"] = parts.judge(RevaluationNetwork, 6)
        terms = {"language": Term(reward, 1 - weight)} if weight < 1 else {}
        if weight:
            terms["vision"] = Term(VisionLanguageReward(parts.judge(EmbeddingNetwork, 6, width=3)), weight)
            self.settings.rewards["vision"] = RewardSettings("vision_language")
        self.rewards = RewardMix(terms)
        model = Checkpoint(networks, VOCABULARY, EncoderSpec("none"), DecodeSettings(beta=0.2, max_length=2))
        corpus = SimpleNamespace(vocabulary=VOCABULARY, rare_words=[])
        data = SimpleNamespace(in_order=lambda _: [self.batch], data=SimpleNamespace(images=[None], corpus=corpus))
        self.module = attached(RlModule(model, self.settings))
        self.module.use_data(data, self.rewards)
        self.probabilities = self.decoder.score(self.batch.features, parts.grouped([CAPTIONS]))[0].sum(-1).exp()

    def step(self, *captions):
        """The training step, had these captions been sampled."""
        steps = iter([caption[t] for caption in captions if t < len(caption)] for t in range(2))
        self.monkeypatch.setattr(word_decoder, "draw", lambda *_: torch.tensor(next(steps)))
        return self.module.training_step(self.batch, 0)

    def gradient(self, loss):
        return torch.cat([part.flatten() for part in parts.gradients(loss, self.decoder).values()])

    def reward(self, captions):
        return self.rewards(parts.rollout(parts.grouped([captions]), self.batch, VOCABULARY)).total[0]

    def expected_gradient(self):
        chances = self.probabilities.detach()
        assert float(chances.sum()) == pytest.approx(1)
        return sum(
            chances[list(drawn)].prod() * self.gradient(self.step(*(CAPTIONS[i] for i in drawn))["loss"])
            for drawn in itertools.product(range(len(CAPTIONS)), repeat=self.settings.samples)
        )

    def true_gradient(self):
        return self.gradient(-(self.probabilities * self.reward(CAPTIONS)).sum())


def mlpr(**settings):
    return {"baseline": "test-time", "sentence_policy": SentencePolicySettings(**settings)}


@pytest.mark.parametrize(
    "settings",
    [
        {"baseline": "none"},
        {"baseline": "greedy"},
        {"baseline": "greedy", "samples": 2},
        {"baseline": "frozen"},
        {"baseline": "leave-one-out", "samples": 2},
        {"baseline": "greedy", "weight": 0.6},
        {"weight": 0.0, **mlpr(guidance=0)},
        {"weight": 1.0, **mlpr(guidance=0)},
        {"weight": 0.6, **mlpr(guidance=0)},
        {"weight": 0.6, **mlpr()},
        {"baseline": "greedy", "reward": by_word},
        {"baseline": "leave-one-out", "samples": 2, "reward": by_word},
    ],
    ids=[
        "reinforce",
        "scst",
        "scst-2",
        "frozen",
        "leave-one-out",
        "row2",
        "row3",
        "row4",
        "row5",
        "mlpr",
        "word",
        "words",
    ],
)
def test_the_policy_gradient_is_unbiased(monkeypatch, settings):
    toy = Toy(monkeypatch, **settings)
    true = toy.true_gradient()
    assert true.norm() > 1e-3
    assert_close(toy.expected_gradient(), true, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("samples", [1, 2])
@pytest.mark.parametrize(("entropy", "kl"), [(0.7, 0), (0, 0.9), (0.3, 0.5)])
def test_the_entropy_bonus_and_the_kl_penalty_have_their_exact_gradients(monkeypatch, samples, entropy, kl):
    toy = Toy(monkeypatch, baseline="frozen", samples=samples, entropy=entropy, kl=kl, sample_dropout=False)
    start = toy.probabilities.detach()
    toy.decoder.head.weight.data.add_(torch.randn(6, 8))  # stands in for training
    chances = toy.probabilities = toy.decoder.score(toy.batch.features, parts.grouped([CAPTIONS]))[0].sum(-1).exp()
    divergence = (chances * (chances / start).log()).sum()
    assert divergence > 0.01
    objective = (chances * toy.reward(CAPTIONS)).sum() - entropy * (chances * chances.log()).sum() - kl * divergence
    assert_close(toy.expected_gradient(), toy.gradient(-objective), atol=1e-5, rtol=1e-4)
    if kl and samples == 1:
        logged = torch.stack([toy.step(caption)["curves"]["rl/kl"] for caption in CAPTIONS])
        assert_close(logged @ chances, divergence)


def test_a_word_answers_only_for_its_own_reward_and_later_ones(monkeypatch):
    toy = Toy(monkeypatch, reward=by_word, baseline="none")
    log_probs = toy.decoder.score(toy.batch.features, parts.grouped([[[A, B]]]))[0, 0]
    assert_close(toy.step([A, B])["loss"], -(torch.tensor([0.4 - 2, -2]) * log_probs).sum())


@pytest.mark.parametrize("baseline", ["greedy", "group-normalised"])
def test_the_first_words_reward_goes_to_no_later_word_under_any_baseline(monkeypatch, baseline):
    def first_word(rollout):
        return [[float(words[0] == "a"), 0.0] for words in rollout.words]

    toy = Toy(monkeypatch, reward=first_word, baseline=baseline, samples=2)
    log_probs = toy.decoder.score(toy.batch.features, parts.grouped([[[A, B], [B, A]]]))[0]
    assert_close(toy.step([A, B], [B, A])["loss"], (log_probs[1, 0] - log_probs[0, 0]) / 2)


def test_the_gradient_and_the_kl_penalty_are_those_of_the_sampling_temperature(monkeypatch):
    toy = Toy(monkeypatch, baseline="greedy", sampling=Distribution(0.6), kl=0.5, sample_dropout=False)

    def chances():
        cooled = [plain_log_probs(toy.decoder, image, caption, temperature=0.6).sum() for caption in CAPTIONS]
        return torch.stack(cooled).exp()

    image = {level: values.vectors[0] for level, values in toy.batch.features.items()}
    start = chances().detach()
    toy.decoder.head.weight.data.add_(torch.randn(6, 8))  # stands in for training
    now = toy.probabilities = chances()
    objective = (now * toy.reward(CAPTIONS)).sum() - 0.5 * (now * (now / start).log()).sum()
    assert_close(toy.expected_gradient(), toy.gradient(-objective), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("sampling", [Distribution(0.6, top_k=2), Distribution(top_p=0.7)])
def test_the_gradient_the_entropy_and_the_kl_are_those_of_the_truncated_distribution(monkeypatch, sampling):
    toy = Toy(monkeypatch, baseline="greedy", sampling=sampling, kl=0.5, entropy=0.2, sample_dropout=False)
    features, captions = toy.batch.features, parts.grouped([CAPTIONS])
    start = toy.decoder.score(features, captions, sampling)[0].sum(-1).detach()
    assert toy.step(CAPTIONS[int(start.argmax())])["curves"]["rl/kl"].abs() < 1e-6
    toy.decoder.head.weight.data.add_(0.2 * torch.randn(6, 8))  # stands in for training

    def log_chance(caption):
        memory, rows = toy.decoder.encode(features), ActiveCaptions.every(1, 1, torch.device("cpu"))
        state, total = toy.decoder.start(memory, rows), 0
        for last, word in zip([BOS, *caption], caption, strict=False):
            output, state, _ = toy.decoder.step(memory, rows, torch.tensor([last]), state)
            total = total + sampling.log_probs(toy.decoder.head(output) + toy.decoder.head.ban)[0, word]
        return total

    now = torch.stack([log_chance(caption) for caption in CAPTIONS])
    (possible,) = now.isfinite().nonzero(as_tuple=True)
    assert 1 < len(possible) < len(CAPTIONS)
    now, start, worth = now[possible], start[possible], toy.reward(CAPTIONS)[possible]
    objective = (now.exp() * (worth - 0.2 * now - 0.5 * (now - start))).sum()
    steps = torch.stack([toy.gradient(toy.step(CAPTIONS[i])["loss"]) for i in possible])
    assert_close(now.detach().exp() @ steps, toy.gradient(-objective), atol=1e-5, rtol=1e-4)


def test_kl_refuses_dropout():
    with pytest.raises(UserError, match="sample_dropout=false"):
        RlSettings(kl=0.1, sample_dropout=True)


def test_eq_8_as_printed_is_biased(monkeypatch):
    toy = Toy(monkeypatch, 0.6, **mlpr(printed=True))
    true = toy.true_gradient()
    assert (toy.expected_gradient() - true).norm() > 0.05 * true.norm()


def test_group_normalising_two_samples_follows_their_ranking(monkeypatch):
    toy = Toy(monkeypatch, baseline="group-normalised", samples=2)
    worth = toy.reward(CAPTIONS)
    wins = (worth[:, None] - worth).sign() @ toy.probabilities.detach()
    assert_close(
        toy.expected_gradient(), toy.gradient(-(toy.probabilities * wins).sum() / 2**0.5), atol=2e-4, rtol=2e-3
    )


def test_mlprs_step_is_the_formula(monkeypatch):
    toy = Toy(monkeypatch, 0.6, **mlpr(guidance=2))
    features, tokens, guide = toy.batch.features, parts.grouped([[[B, EOS]]]), toy.module.networks["sentence_policy"]
    ahead = decode(toy.decoder, features, DecodeSettings(beta=0.2, max_length=2), guide)
    b, r_ll = WORTH[VOCABULARY.text(ahead[0].tolist())], WORTH["b"]
    r_vl = toy.rewards.terms["vision"].reward.network.similarity(features, tokens)[0, 0]
    c, log_probs = guide.prefix_similarity(features, tokens)[0, 0], toy.decoder.score(features, tokens)[0, 0]
    delta = 0.6 * r_vl + 0.4 * r_ll - 0.6 * c - 0.4 * b
    formula = -(delta[:2].detach() * log_probs).sum() + delta.square().mean() / 1.2 + 2 * (r_vl - c).square().mean()
    loss = toy.step([B, EOS])["loss"]
    assert_close(loss, formula)
    assert_close(parts.gradients(loss, toy.module), parts.gradients(formula, toy.module))


def test_eq_18s_step_is_the_formula(monkeypatch):
    toy = Toy(monkeypatch, baseline="frozen", ren=RenSettings(estimator="eq18", gamma=15, lr=0.01))
    tokens, ren = parts.grouped([[[A, B]]]), toy.module.networks["ren"]
    b = toy.reward(parts.trimmed(decode(toy.decoder, toy.batch.features, DecodeSettings(max_length=2))))[0]
    loss = toy.step([A, B])["loss"]
    credit = toy.module.credit.parts[-1]
    ((_, z),) = credit.pending
    assert_close(loss, -((WORTH["a b"] - b) * (1 + z.sigmoid()) * toy.decoder.score(toy.batch.features, tokens)).sum())

    toy.decoder.head.bias.data[B] = 100  # stands in for the captioner's update: it now says "b b"
    gain, before = WORTH["b b"] - b, ren.output.bias.clone()
    assert gain != 0
    expected = before + 0.01 * 15 * gain * ((z - ren(tokens)) / 0.25).sum()
    credit.after_update(toy.module.baseline_rewards)
    assert_close(ren.output.bias, expected)


@pytest.mark.parametrize("baseline", ["greedy", "frozen", "leave-one-out", "group-normalised"])
def test_a_constant_reward_gives_no_gradient(monkeypatch, baseline):
    toy = Toy(monkeypatch, reward=lambda rollout: [0.7] * len(rollout), baseline=baseline, samples=3)
    assert not toy.gradient(toy.step([A, B], [EOS], [B, EOS])["loss"]).any()


def test_empty_samples_give_finite_numbers(monkeypatch):
    output = Toy(monkeypatch, 0.6, samples=2, ren=RenSettings(), **mlpr()).step([EOS], [EOS])
    assert output["loss"].isfinite() and all(value.isfinite() for value in output["curves"].values())
    assert output["curves"]["samples/length"] == 0


def test_curves_of_a_step(monkeypatch):
    toy = Toy(monkeypatch, 0.6, samples=4, baseline="none")
    curves = {name: float(value) for name, value in toy.step([A, EOS], [A, B], [B, EOS], [EOS])["curves"].items()}
    assert curves["reward/language"] == pytest.approx((0.9 + 1.5 + 0.3 + 0.1) / 4)  # unweighted
    assert curves["rl/reward"] == pytest.approx(0.4 * curves["reward/language"] + 0.6 * curves["reward/vision"])
    assert [curves[f"samples/{name}"] for name in ("length", "cut-off", "bad-endings")] == [1, 0.25, 0.25]


def test_xe_is_the_mean_over_tokens_with_rare_words_as_unk():
    decoder = parts.decoder("cnn-rnn", 6)
    chances = torch.tensor([0.05, 0.05, 0.2, 0.1, 0.5, 0.1])  # PAD, BOS, EOS, UNK, a, b
    decoder.head.load_state_dict({"weight": torch.zeros(6, 8), "bias": chances.log()})
    model = Checkpoint({"decoder": decoder}, VOCABULARY, EncoderSpec("none"), DecodeSettings(max_length=2))
    step = attached(XeModule(model, XeSettings())).training_step(parts.batch([[[A, 9, EOS], [EOS]], [[B, EOS]]]), 0)
    assert_close(step["loss"], -torch.tensor([0.5, 0.1, 0.2, 0.2, 0.1, 0.2]).log().mean())
