"""A replay gives what a plain call gives."""

import pytest
import torch

from captionrl.decoding import DecodeSettings, decode
from captionrl.features import FINE, GRID, POOLED, Level
from captionrl.networks.base import Shapes
from captionrl.networks.decoders import DECODERS, DecoderSettings
from captionrl.networks.embedding import EmbeddingNetwork
from captionrl.networks.reader import ReaderSettings
from captionrl.runtime.cuda_graphs import SWITCH
from tests.captionrl.runtime import recorded_graphs

SHAPES = Shapes(24, {POOLED: 12, GRID: 12, FINE: 12})
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=ON_GPU)])
def device(request, monkeypatch):
    monkeypatch.setenv(SWITCH, "1")
    if request.param == "cpu":
        request.getfixturevalue("fixed_shapes")
        recorded_graphs.install(monkeypatch)
    return request.param


@pytest.fixture
def replays(device, monkeypatch):
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: seen.append(graph) or replay(graph))
    return seen


def trained(name, bf16, device):
    """The captions and gradients of steps that each accumulate two batches."""
    torch.manual_seed(0)
    decoder = DECODERS[name](DecoderSettings(width=16, attention_width=8, layers=2, tie_embeddings=True), SHAPES).to(
        device
    )
    reader, results = EmbeddingNetwork(ReaderSettings(8, 8), SHAPES).to(device), []
    weights = [*decoder.parameters(), *reader.parameters()]
    optimiser = torch.optim.SGD(weights, 0.01)
    for step in range(5):
        torch.manual_seed(step)
        features = {
            level: Level(torch.randn(3, 1 if level == POOLED else 4, 12, device=device)) for level in SHAPES.features
        }
        with torch.autocast(device, torch.bfloat16, enabled=bf16):
            first, second = (decoder.sample(features, 2, 3) for _ in range(2))
            loss = first.log_probs.mean() - 2 * second.log_probs.mean() - decoder.score(features, first.tokens).mean()
            loss = loss + reader.prefix_similarity(features, first.tokens).mean()
            results += [decode(decoder, features, DecodeSettings(1, beta, max_length=3), reader) for beta in (1, 0.5)]
        loss.backward()
        results += [first.tokens, second.tokens, *(weight.grad.clone() for weight in weights)]
        if step % 2 and not bf16:  # in bf16, the order of two sums would soon change a drawn word
            optimiser.step()
            optimiser.zero_grad()
    return results


@pytest.mark.parametrize(
    ("name", "bf16"), [*((name, False) for name in DECODERS), ("haf", True), ("transformer", True)]
)
@pytest.mark.slow
def test_training_is_the_same_with_and_without_graphs(name, bf16, device, replays, monkeypatch):
    with_graphs, count = trained(name, bf16, device), len(replays)
    monkeypatch.setenv(SWITCH, "0")
    without = trained(name, bf16, device)
    assert len(replays) == count > 0
    tolerance = 0.05 if bf16 else 1e-4
    for ours, plain in zip(with_graphs, without, strict=True):
        assert (ours - plain).float().norm() <= (tolerance * plain.norm() + 1e-6 if plain.is_floating_point() else 0)


def test_a_replay_in_bf16_sees_new_weights(device, replays):
    decoder = DECODERS["cnn-rnn"](DecoderSettings(width=16), SHAPES).to(device)
    features = {POOLED: Level(torch.randn(3, 1, 12, device=device))}
    for word in range(5, 10):
        with torch.no_grad():
            decoder.head.weight.zero_()
            decoder.lstm.gates.bias.fill_(10)
            decoder.head.weight[word] = 10
        with torch.autocast(device, torch.bfloat16):
            assert (decode(decoder, features, DecodeSettings(max_length=3)) == word).all()
    assert replays
