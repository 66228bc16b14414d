import pytest
import torch
from torch.testing import assert_close

from captionrl.features import GRID, Level
from captionrl.networks.attention import AdditiveAttention
from captionrl.networks.base import Shapes
from captionrl.networks.embedding import EmbeddingNetwork
from captionrl.networks.layers import Dropout, ImageMap, LSTMCell
from captionrl.networks.rows import ActiveCaptions
from captionrl.networks.word_head import WordHead
from captionrl.runtime import products
from captionrl.runtime.products import FEW_ROWS, input_gradient, linear
from captionrl.text.special import BOS, EOS, UNK
from tests import parts
from tests.parts import A, B, C


@pytest.mark.parametrize("avx512", [False, True])
@pytest.mark.parametrize("rows", [1, 9, FEW_ROWS, FEW_ROWS + 1])
@pytest.mark.parametrize("words", [21, 512, 531])
def test_every_form_of_the_product_equals_torchs(monkeypatch, rows, words, avx512):
    monkeypatch.setattr(products, "MKL_HAS_AVX512", avx512)
    monkeypatch.setattr(products, "MANY_WEIGHTS", 0)
    head, inputs, gradient = WordHead(6, words).requires_grad_(False), torch.randn(rows, 6), torch.randn(rows, words)
    assert_close(linear(inputs, head.weight, head.bias), head(inputs))
    assert_close(linear(inputs, head.weight, None), inputs @ head.weight.T)
    assert_close(input_gradient(gradient, head.weight), gradient @ head.weight, atol=1e-4, rtol=1e-5)
    assert_close(head.probabilities(inputs, head.buffer(rows), ban=False), head(inputs).softmax(1))


@pytest.mark.parametrize("avx512", [False, True])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("shape", [(2,), (9,), (1, 9), (FEW_ROWS + 1,)])
def test_a_cold_layer_equals_torchs(monkeypatch, shape, bias, avx512):
    monkeypatch.setattr(products, "MKL_HAS_AVX512", avx512)
    monkeypatch.setattr(products, "MANY_WEIGHTS", 0)
    layer, inputs = products.ColdLinear(6, 300, bias), torch.randn(*shape, 6)
    with torch.no_grad():
        assert_close(layer(inputs), torch.nn.functional.linear(inputs, layer.weight, layer.bias))


def test_bf16_rows_are_padded_with_zeros_to_a_few_counts():
    padded = [products.pad_rows(torch.ones(rows, 1, dtype=torch.bfloat16)) for rows in range(1, 2049)]
    assert [int(rows.count_nonzero()) for rows in padded] == list(range(1, 2049))
    assert len({len(rows) for rows in padded}) == 40


def test_lstm_cell_equals_torchs():
    ours, theirs = LSTMCell(3, 4), torch.nn.LSTMCell(3, 4)
    order = torch.arange(16).view(4, 4)[[0, 1, 3, 2]].flatten()  # torch puts the candidate third
    weight, bias = ours.gates.weight[order], ours.gates.bias[order]
    theirs.load_state_dict(
        {"weight_ih": weight[:, :3], "weight_hh": weight[:, 3:], "bias_ih": bias, "bias_hh": torch.zeros(16)}
    )
    inputs, hidden, cell = torch.randn(5, 3), torch.randn(5, 4), torch.randn(5, 4)
    assert_close(ours([inputs], hidden, cell), theirs(inputs, (hidden, cell)))


def test_attention_and_its_gradients_equal_the_formulas():
    attention, vectors, hidden = AdditiveAttention(4, 3), torch.randn(2, 5, 4), torch.randn(3, 4)
    leaves = [vectors.requires_grad_(), hidden.requires_grad_(), *attention.parameters()]
    rows = ActiveCaptions.at(torch.tensor([3, 0, 2]), per_image=2)
    context, weights = attention(attention.prepare(Level(vectors)), rows, hidden)
    own = vectors[[1, 0, 1]]
    expected = (torch.tanh(attention.key(own) + attention.query(hidden)[:, None]) @ attention.score).softmax(1)
    assert_close(weights, expected)
    assert_close(context, (expected[..., None] * own).sum(1))
    direction = torch.randn_like(weights)
    assert_close(*(torch.autograd.grad(result, leaves, direction) for result in (weights, expected)))


def test_dropout_drops_its_share_and_keeps_the_mean():
    dropped = Dropout(0.3)(torch.ones(100_000))
    assert float((dropped == 0).float().mean()) == pytest.approx(0.3, abs=0.01)
    assert float(dropped.mean()) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(("scale", "shift"), [(0.01, 0.0), (300.0, 1000.0)])
def test_a_backbones_scale_makes_no_difference(scale, shift):
    image_map, vectors = ImageMap(GRID, Shapes(9, {GRID: 6}), 4, 0.0), torch.randn(8, 3, 6)
    results = []
    for features in ({GRID: Level(vectors)}, {GRID: Level(vectors * scale + shift)}):
        image_map.calibrate(features)
        results.append(image_map(features).vectors)
    assert_close(*results, atol=1e-5, rtol=1e-4)


def test_prefix_similarity_is_the_cosine_after_each_token():
    network, features = parts.judge(EmbeddingNetwork), parts.stacked(parts.regions((1, 1)))
    captions = [[[A, B, EOS], [EOS]], [[C, 99], [B, B, A, EOS]]]
    confidence = network.prefix_similarity(features, parts.grouped(captions))
    whole, images = network.similarity(features, parts.grouped(captions)), network.image_map(features).vectors[:, 0]
    for i, j in ((0, 0), (0, 1), (1, 0), (1, 1)):
        state, expected = network.reader.lstm.zeros(1), torch.zeros(5)
        for t, word in enumerate([BOS, *captions[i][j]]):
            state = network.reader.step(torch.tensor([UNK if word == 99 else word]), state)
            expected[t] = torch.cosine_similarity(network.caption_map(state[0]), images[i])[0]
        assert_close(confidence[i, j], expected)
        assert_close(whole[i, j], expected[t])
