"""A plain policy whose tokens are letters, and whose start and end token is 0, which word decoders pad with."""

import itertools

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.testing import assert_close

from captionrl.checkpoint import Checkpoint
from captionrl.decoding import DecodeSettings, Ensemble, decode
from captionrl.encoders import EncoderSpec
from captionrl.networks.base import Shapes
from captionrl.networks.decoders import DecoderSettings
from captionrl.networks.embedding import EmbeddingNetwork
from captionrl.policies import Policy, Step, Tokenizer, base
from captionrl.text.special import EOS, PAD
from captionrl.text.vocabulary import Vocabulary
from lightning_modules.rl.module import RlModule
from lightning_modules.rl.settings import RlSettings, SentencePolicySettings
from rewards.mix import RewardMix, Term
from rewards.rollout import Rollout
from tests import parts


class Letters(Tokenizer):
    start_token = end_token = 0

    def __init__(self, letters):
        self.letters, self.size = f"_{letters}", 1 + len(letters)

    def encode(self, text):
        return [self.letters.index(letter) for letter in text]

    def decode(self, tokens):
        return "".join(self.letters[token] for token in tokens)


class Gru(Policy):
    """Its state is a dictionary, which only its own `reorder` understands."""

    levels, tokenizer = ("pooled",), Letters("a ")

    def __init__(self):
        super().__init__(DecoderSettings(), Shapes(6, parts.WIDTHS))
        self.image, self.embedding = nn.Linear(6, 8), nn.Embedding(3, 8)
        self.cell, self.head = nn.GRUCell(8, 8), nn.Linear(8, 3)

    def start(self, features, rows):
        return {"hidden": self.image(rows.of(features["pooled"].vectors[:, 0]))}

    def reorder(self, state, index):
        return {"hidden": state["hidden"][index]}

    def step(self, features, rows, tokens, state):
        hidden = self.cell(self.embedding(tokens), state["hidden"])
        return Step(3 * self.head(hidden), {"hidden": hidden})


def every_caption(length):
    ended = [[*tokens, 0] for size in range(length) for tokens in itertools.product((1, 2), repeat=size)]
    return ended + [list(tokens) for tokens in itertools.product((1, 2), repeat=length)]


def padded(captions, length):
    return torch.tensor([[caption + [-1] * (length - len(caption)) for caption in captions]])


def test_samples_carry_the_log_probabilities_and_gradients_that_scoring_gives():
    policy, features = Gru(), parts.stacked(parts.regions())
    samples = policy.sample(features, 6, 5)
    scored = policy.score(features, samples.tokens)
    assert (samples.tokens == -1).any() and (samples.log_probs[samples.tokens == 0] < 0).all()  # the end has a gradient
    assert_close(samples.log_probs, scored)
    assert_close(*(parts.gradients(each.sum(), policy) for each in (samples.log_probs, scored)))


@torch.no_grad()
@pytest.mark.parametrize("beta", [1.0, 0.4])
def test_a_beam_that_holds_everything_finds_the_best_caption(beta):
    policy, features = Gru(), parts.stacked(parts.regions([1] * 16))
    policy.head.bias[0] -= 0.7
    guide = parts.judge(EmbeddingNetwork, policy.tokenizer.reader_size, width=3)
    captions = padded([caption for caption in every_caption(4) if caption[-1] == 0], 4).expand(16, -1, -1)
    confidence = guide.prefix_similarity(features, policy.tokenizer.reader_ids(captions))[..., 1:]
    best = (beta * policy.score(features, captions) + (1 - beta) * confidence).sum(-1).argmax(1)
    found = decode(policy, features, DecodeSettings(20, beta, max_length=4), guide)
    assert list(map(policy.tokenizer.content, found.tolist())) == list(
        map(policy.tokenizer.content, captions[0, best].tolist())
    )


@pytest.mark.parametrize("settings", [{}, {"beam_size": 4, "beam_groups": 2}, {"risk_samples": 6}])
def test_a_batch_and_an_ensemble_of_copies_decode_as_single_images(settings):
    policy, images, settings = Gru(), parts.regions([1] * 5), DecodeSettings(max_length=6, **settings)
    policy.tokenizer = policy.tokenizer.for_data(Vocabulary(["a", "aa"]))

    def texts(model, images):
        return list(map(policy.tokenizer.text, decode(model, parts.stacked(images), settings).tolist()))

    singles = [texts(policy, [image])[0] for image in images]
    assert texts(policy, images) == texts(Ensemble([policy, policy]), images) == singles


def test_tokens_map_to_the_datas_words():
    tokenizer = Letters("adogsx' ,.A").for_data(Vocabulary(["a", "dog"]), rare_words=["'s"])
    tokens = padded([[*tokenizer.encode("A dog's x, ox x."), 0], tokenizer.encode("a dog")], 17)
    rollout = Rollout(tokens, parts.batch([[[EOS]]]), tokenizer)
    assert rollout.words == [["a", "dog", "'s", "x", "ox", "x"], ["a", "dog"]]
    assert rollout.tokens.tolist() == [[4, 5, 6, 7, 8, 7, EOS], [4, 5, *[PAD] * 5]]
    #                                        A  _  d  o  g  '  s  _  x  ,  _  o  x  _  x  .  end
    assert rollout.words_before[0, 0].tolist() == [0, 0, 1, 1, 1, 1, 1, 1, 3, 3, 3, 4, 4, 4, 5, 5, 5]


def by_word(rollout):
    return [[len(word) - 1.5 - place for place, word in enumerate(words)] for words in rollout.words]


@pytest.mark.parametrize("settings", [{}, {"sentence_policy": SentencePolicySettings(guidance=0)}])
def test_the_gradient_of_a_per_word_reward_is_unbiased(monkeypatch, settings):
    policy, batch, captions = Gru(), parts.batch([[[EOS]]]), every_caption(4)
    networks = {"decoder": policy, "sentence_policy": parts.judge(EmbeddingNetwork, policy.tokenizer.reader_size)}
    model = Checkpoint(networks, Vocabulary(["a"]), EncoderSpec("none"), DecodeSettings(max_length=4))
    module = RlModule(model, RlSettings(samples=1, **settings))
    module.rewards, module.trainer = RewardMix({"mine": Term(by_word, 1)}), pl.Trainer(accelerator="cpu", logger=False)

    def gradient(loss):
        return torch.cat([part.flatten() for part in parts.gradients(loss, policy).values()])

    def step(caption):
        tokens = iter(caption)
        monkeypatch.setattr(base, "draw", lambda *_: torch.tensor([next(tokens)]))
        return gradient(module.training_step(batch, 0)["loss"])

    chances = policy.score(batch.features, padded(captions, 4))[0].sum(-1).exp()
    rewards = module.rewards(Rollout(padded(captions, 4), batch, module.tokenizer)).total[0]
    assert float(chances.detach().sum()) == pytest.approx(1)
    expected = sum(chance * step(caption) for chance, caption in zip(chances.detach(), captions, strict=True))
    assert_close(expected, gradient(-(chances * rewards).sum()), atol=1e-5, rtol=1e-4)
