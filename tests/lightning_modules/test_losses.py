"""Each loss against a value that was worked by hand."""

import math

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from captionrl.metrics.retrieval import Recall
from captionrl.networks.sentence import sentence_hinge
from lightning_modules.embedding import paraphrases, ranking_loss
from lightning_modules.rl.baselines import group_normalised, leave_one_out
from lightning_modules.rl.objectives import policy_loss
from lightning_modules.rl.ren_eq18 import ren_loss, word_advantages
from lightning_modules.rl.sentence_policy import guidance_loss, sentence_errors, sentence_policy_loss

CONFIDENCE = [[[0.1, 0.3, 0.5, 0.0]]]  # c_0, c_1, c_2 and padding
PREFIXES = tensor([[[True, True, True, False]]])


def value_and_gradient(loss, values):
    values = tensor(values, requires_grad=True)
    result = loss(values)
    return float(result.detach()), torch.autograd.grad(result, values)[0]


def test_policy_loss():
    advantage = tensor([[[2.0, 1.0, 9.0], [-1.0, -1.0, -1.0]]], requires_grad=True)
    loss = policy_loss(tensor([[[-1.0, -2.0, 0.0], [-0.5, -0.5, -1.0]]]), advantage)
    assert float(loss) == (4 - 2) / 2
    assert not loss.requires_grad


def test_sentence_policy_loss():
    # λ = 0.6, r_vl = 0.5, r_ll = 1, b′ = 0.5: r = 0.7, and δ = 0.7 − 0.6·c − 0.2.
    def loss(confidence):
        errors = sentence_errors(tensor([[0.4 * (1 - 0.5)]]), tensor([[0.5]]), confidence, 0.6)
        assert_close(errors[0, 0, :3], tensor([0.44, 0.32, 0.2]))
        return sentence_policy_loss(errors, confidence, PREFIXES, 0.6)

    value, gradient = value_and_gradient(loss, CONFIDENCE)
    assert value == pytest.approx((0.1936 + 0.1024 + 0.04) / 3 / 1.2)
    assert_close(gradient[0, 0], -tensor([0.44, 0.32, 0.2, 0]) / 3)  # Eq. 8: −δ·∇c


def test_sentence_policy_loss_without_the_vision_language_reward():
    def loss(confidence):
        errors = sentence_errors(tensor([[0.5]]), tensor([[0.0]]), confidence, 0)
        return sentence_policy_loss(errors, confidence, PREFIXES, 0)

    value, gradient = value_and_gradient(loss, CONFIDENCE)
    assert value == pytest.approx((0.16 + 0.04 + 0) / 3 / 2)
    assert_close(gradient[0, 0], -tensor([0.4, 0.2, 0, 0]) / 3)


def test_guidance():
    value, gradient = value_and_gradient(lambda c: guidance_loss(tensor([[0.6]]), c, PREFIXES), CONFIDENCE)
    assert value == pytest.approx((0.25 + 0.09 + 0.01) / 3)
    assert_close(gradient[0, 0], -2 * tensor([0.5, 0.3, 0.1, 0]) / 3)


def test_ranking_loss_does_not_count_an_images_other_caption_as_a_negative():
    similarity = tensor([[0.9, 0.3, 0.4], [0.1, 0.6, 0.5]])  # captions 0 and 1 are of image 0
    wrong_images = 0 + (0.2 - 0.3 + 0.6) + (0.2 - 0.5 + 0.4)
    wrong_captions = 0 + (0.2 - 0.3 + 0.4) + 0 + (0.2 - 0.5 + 0.6)
    loss = ranking_loss(similarity, tensor([0, 0, 1]), 0.2)
    assert float(loss) == pytest.approx((wrong_images + wrong_captions) / 3)


def test_sentence_hinge():
    own = tensor([[True, True, False, False]])
    similarity = [[0.9, 0.5, 0.6, 0.4]]
    value, gradient = value_and_gradient(lambda s: sentence_hinge(s, own, ~own, 0.2).sum(), similarity)
    assert value == pytest.approx((0 + 0.3) / 2)
    assert_close(gradient, tensor([[0, -0.5, 0.5, 0]]))
    value, gradient = value_and_gradient(lambda s: sentence_hinge(s, own, ~own, 0.2, hardest=False).sum(), similarity)
    assert value == pytest.approx((0 + (0.3 + 0.1) / 2) / 2)
    assert_close(gradient, tensor([[0, -0.5, 0.25, 0.25]]))


@pytest.mark.parametrize("hardest", [True, False])
def test_sentence_hinge_with_no_other_image_is_zero(hardest):
    own = tensor([[True, True]])
    value, gradient = value_and_gradient(lambda s: sentence_hinge(s, own, ~own, 0.2, hardest).sum(), [[0.1, -0.5]])
    assert value == 0 and not gradient.any()


def test_sn_pairs_different_captions_of_one_image():
    image = tensor([0, 0, 1])
    assert paraphrases(image[:, None] == image).int().tolist() == [[0, 1, 0], [1, 0, 0], [0, 0, 1]]


def test_word_credit_and_its_printed_form():
    arguments = tensor([[[-0.2]]]), tensor([[0.8]]), tensor([[[0.5, 0.9]]])  # R − b, R and W
    assert_close(word_advantages(*arguments), tensor([[[-0.3, -0.38]]]))
    assert_close(word_advantages(*arguments, printed=True), tensor([[[0.2, 0.52]]]))  # above 0, though R < b


def test_ren_loss():
    draws, real = tensor([[[0.5, 0.0, 3.0]]]), tensor([[[True, True, False]]])
    value, gradient = value_and_gradient(lambda m: ren_loss(m, draws, real, tensor([[0.1]]), 15), [[[0.0, 1, 0]]])
    assert value == pytest.approx(-1.5 * (-0.5 - 2 - 2 * math.log(0.5 * math.sqrt(2 * math.pi))))
    assert_close(gradient, -1.5 * tensor([[[0.5, -1, 0]]]) / 0.25)


def test_baselines_from_the_other_samples():
    rewards = tensor([[1.0, 2.0, 6.0], [0.1, 0.1, 0.1]])
    assert_close(leave_one_out(rewards, None), tensor([[-3, -1.5, 4.5], [0, 0, 0]]))
    assert_close(group_normalised(rewards, None), tensor([[-2, -1, 3], [0, 0, 0]]) / 7**0.5, atol=1e-4, rtol=0)


def recall(queries, query_image, keys, key_image):
    metric = Recall()
    metric.update(queries, query_image, keys, key_image)
    return [float(value) for value in metric.compute().values()]


def test_recall_matches_by_image_whatever_the_number_of_captions():
    image = torch.repeat_interleave(tensor([1, 5, 7]))
    captions, images = torch.eye(3)[image], torch.eye(3)
    captions[0] = tensor([0.0, 1.0, 0.0])  # image 0's only caption now fits image 1
    assert recall(captions, image, images, torch.arange(3)) == pytest.approx([12 / 13, 1, 1])
    assert recall(images, torch.arange(3), captions, image) == pytest.approx([1 / 3, 2 / 3, 2 / 3])


@pytest.mark.parametrize("value", [1.0, math.nan])
def test_constant_embeddings_recall_nothing(value):
    same = torch.full((20, 4), value)
    assert recall(same, torch.arange(20), same, torch.arange(20)) == [0, 0, 0]
