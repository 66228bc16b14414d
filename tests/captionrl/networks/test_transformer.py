import torch
from torch import nn
from torch.testing import assert_close

from captionrl.networks.rows import Packed
from captionrl.text.special import BOS, EOS
from tests import parts
from tests.parts import A, B, C


def as_torchs(block):
    layer = nn.TransformerDecoderLayer(8, block.heads, 16, dropout=0, batch_first=True, norm_first=True)
    layer.norm1, layer.norm2, layer.norm3 = block.norms
    layer.linear1, layer.linear2 = block.widen, block.narrow
    for attention, inputs, output in (
        (layer.self_attn, [block.words_in], block.words_out),
        (layer.multihead_attn, [block.image_query, block.image_in], block.image_out),
    ):
        attention.in_proj_weight.data = torch.cat([part.weight for part in inputs])
        attention.in_proj_bias.data = torch.cat([part.bias for part in inputs])
        attention.out_proj.load_state_dict(output.state_dict())
    return layer


def test_both_the_cached_and_the_parallel_pass_equal_torchs_decoder():
    decoder, features = parts.decoder("transformer"), parts.stacked(parts.regions([3]))
    captions = parts.grouped([[[A, B, C, EOS]]])
    pooled = decoder.pooled(features).vectors
    places = decoder.image_norm(torch.cat([pooled, decoder.grid(features).vectors], 1))
    angles = torch.arange(4)[:, None] * decoder.frequencies
    x = decoder.embed(torch.tensor([BOS, A, B, C])) + torch.cat([angles.sin(), angles.cos()], 1) / 2 + pooled
    for block in decoder.blocks:
        x = as_torchs(block)(x, places, tgt_mask=nn.Transformer.generate_square_subsequent_mask(4))
    expected, packed = decoder.output_norm(x[0]), Packed(captions[0])
    assert_close(decoder.parallel_outputs(decoder.encode(features), captions, packed), expected)
    assert_close(torch.cat([step.output for step in decoder.teacher_force(features, captions, packed)]), expected)
