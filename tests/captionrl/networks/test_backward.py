"""The hand-written backward passes give the gradients of plain autograd, however often a graph is used."""

import pytest
import torch

from captionrl.networks.decoders import DECODERS
from captionrl.text.special import EOS
from tests import parts
from tests.parts import A, B, C, D

CAPTIONS = parts.grouped([[[A, B, EOS], [C, EOS]], [[D, D, A, EOS]], [[B, EOS]]])


@pytest.fixture(params=[(name, way) for name in DECODERS for way in ("score", "sample")], ids="-".join)
def graph(request):
    """A decoder, and a function that makes the same log-probabilities in a new graph at each call."""
    name, way = request.param
    decoder, features = parts.decoder(name), parts.stacked(parts.regions())

    def log_probs():
        torch.manual_seed(1)
        return decoder.score(features, CAPTIONS) if way == "score" else decoder.sample(features, 2, 5).log_probs

    return decoder, log_probs


def gradients(decoder):
    found = {name: parameter.grad for name, parameter in decoder.named_parameters()}
    decoder.zero_grad()
    return found


def test_two_backward_passes_add_up(graph):
    decoder, log_probs = graph
    (2 * log_probs().sum()).backward()
    expected, loss = gradients(decoder), log_probs().sum()
    loss.backward(retain_graph=True)
    loss.backward(retain_graph=True)
    torch.testing.assert_close(gradients(decoder), expected)


def test_two_losses_share_a_graph(graph):
    decoder, log_probs = graph
    log_probs().sum().backward()
    expected, shared = gradients(decoder), log_probs()
    shared[..., 1:].sum().backward(retain_graph=True)
    shared[..., 0].sum().backward()
    torch.testing.assert_close(gradients(decoder), expected, atol=1e-4, rtol=1e-4)


def test_the_gradient_of_one_parameter_leaves_nothing_behind(graph):
    decoder, log_probs = graph
    log_probs().sum().backward()
    expected, loss = gradients(decoder), log_probs().sum()
    for name, parameter in decoder.named_parameters():
        torch.testing.assert_close(torch.autograd.grad(loss, parameter, retain_graph=True)[0], expected[name])
    loss.backward()
    torch.testing.assert_close(gradients(decoder), expected)


def test_a_second_derivative_is_refused(graph):
    decoder, log_probs = graph
    with pytest.raises(NotImplementedError, match="create_graph"):
        torch.autograd.grad(log_probs().sum(), list(decoder.parameters()), create_graph=True)
