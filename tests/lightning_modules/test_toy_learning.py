"""REN, SN and the embedding learn what they are for."""

from itertools import pairwise
from unittest.mock import Mock

import pytest
import torch

import experiments
from benchmarks import colour_credit
from captionrl.checkpoint import Checkpoint
from captionrl.networks.ren import RevaluationNetwork
from captionrl.text.special import EOS
from captionrl.text.tokenizer import tokenize
from experiments.training.runner import train
from lightning_modules.rl.credit_settings import RenSettings
from lightning_modules.rl.ren_eq18 import Eq18RenCredit
from tests import parts
from tests.parts import A, B, C, D


@pytest.mark.slow
def test_eq_18_learns_to_weight_the_word_that_decides_the_reward():
    """A toy captioner improves with the credit that word A gets, and loses by credit that is wasted on the others."""
    ren, batch = parts.judge(RevaluationNetwork), parts.batch([[[EOS]]] * 32)
    credit = Eq18RenCredit(ren, RenSettings(gamma=15, lr=0.01))
    for _ in range(400):
        tokens = torch.tensor([A, B, C, D])[torch.rand(32, 1, 4).argsort()]
        weights = credit(parts.rollout(tokens, batch), Mock(), torch.ones(tokens.shape)).advantages - 1
        gain = (weights * torch.where(tokens == A, 1, -1 / 3)).sum(-1)
        credit.after_update(Mock(return_value=Mock(greedy=gain.clone, frozen=gain.mean)))
    weights = ren(tokens).sigmoid()
    assert weights[tokens == A].min() > weights[tokens != A].max()
    assert weights[tokens == A].mean() > 0.8 > 0.3 > weights[tokens != A].mean()


@pytest.mark.slow
def test_the_exact_gradient_finds_the_colour_word_on_the_scenes(tmp_path):
    keys = colour_credit.task(0, tmp_path) | colour_credit.REN | {"trainer.max_steps": 240}
    assert colour_credit.colour_weight(experiments.train("rl-scst", keys)) > 2


def pretrained(recipe, tiny):
    keys = {"scene_count": 320, "batch_size": 16, "trainer.max_epochs": 10, "reader.width": 32, "reader.hidden": 32}
    (outcome,) = train(recipe, tiny | keys | {"warmup_epochs": 5})
    return Checkpoint.load(outcome.folder.path), outcome.result["val"]


@pytest.mark.slow
def test_sn_ranks_a_paraphrase_above_another_images_caption(tiny):
    model, _ = pretrained("pretrain-sn", tiny)
    ids = {word: number for number, word in enumerate(model.vocabulary.words, 4)}
    scenes = ["two red circles", "three blue squares", "two green triangles", "three black circles"]

    def tokens(wording):
        return torch.tensor([[*map(ids.get, tokenize(wording.format(scene))), EOS] for scene in scenes])

    candidates = model.networks["sn"].embed_candidates(tokens("A picture of {} on the left."))
    paraphrases = model.networks["sn"].embed_references(tokens("The left side has {}."))
    same_wording = model.networks["sn"].embed_references(tokens("A picture of {} on the left."))
    for own, other in pairwise(range(len(scenes))):
        assert candidates[own] @ paraphrases[own] > candidates[own] @ same_wording[other]


@pytest.mark.slow
def test_the_embedding_retrieves_scenes(tiny):
    _, scores = pretrained("pretrain-embedding", tiny)
    assert scores["text-to-image R@5"] > 0.7  # chance is 5 of 40
    assert scores["image-to-text R@5"] > 0.7
