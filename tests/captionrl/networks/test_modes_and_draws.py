import pytest
import torch
from torch import nn

from captionrl.networks.base import evaluating
from captionrl.policies.sampling import draw
from tests import parts


@pytest.mark.parametrize("parent_trains", [True, False])
def test_evaluating_gives_each_submodule_its_own_mode_back(parent_trains):
    network = nn.Sequential(nn.Dropout(), nn.Dropout()).train(parent_trains)
    network[0].train(not parent_trains)
    modes = [module.training for module in network.modules()]
    with evaluating(network, None, network[1]):
        assert not any(module.training for module in network.modules())
    assert [module.training for module in network.modules()] == modes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rare_words_are_drawn_evenly_in_half_precision(dtype):
    """After a likely word, 64 that are each rarer than the step between two half-precision numbers near 1."""
    probabilities = torch.tensor([1 - 2**-7] + [2**-13] * 64, dtype=dtype)
    counts = draw(probabilities.expand(400_000, -1)).bincount(minlength=65)
    assert counts[1:].min() > 20 and counts[1:].max() < 85  # 49 are expected of each


def test_a_caption_draws_the_same_words_whenever_the_other_images_captions_end():
    decoder, (first, second, third) = parts.decoder("attention"), parts.regions((3, 3, 3))

    def last_images_captions(images):
        torch.manual_seed(0)
        return list(map(parts.trimmed, decoder.sample(parts.stacked(images), 8, 6).tokens))

    (*others, mine), (*changed, again) = map(last_images_captions, ([first, third], [second, third]))
    assert mine == again and list(map(len, others[0])) != list(map(len, changed[0]))
