"""A pre-norm Transformer decoder over the pooled feature and the grid, with a key-value cache as its state."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captionrl.errors import UserError
from captionrl.features import GRID, POOLED, Features
from captionrl.networks.base import Shapes
from captionrl.networks.decoders.base import Decoder, DecoderSettings, last_words
from captionrl.networks.layers import Dropout, ImageMap
from captionrl.networks.rows import ActiveCaptions, Packed, State
from captionrl.networks.stepwise import StepLinear
from captionrl.policies import Step


class ImageKeysValues(NamedTuple):
    """One block's cross-attention keys and values for an image. The pooled feature is the first of the K regions."""

    keys: Tensor  # (B, heads, K, d)
    values: Tensor
    mask: Tensor | None  # (B, K)


class Memory(NamedTuple):
    pooled: Tensor  # (B, H), added to every word
    blocks: list[ImageKeysValues]


class Block(nn.Module):
    def __init__(self, settings: DecoderSettings) -> None:
        super().__init__()
        width, self.heads = settings.width, settings.heads
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.words_in, self.words_out = StepLinear(width, 3 * width), StepLinear(width, width)
        self.image_query, self.image_out = StepLinear(width, width), StepLinear(width, width)
        self.image_in = nn.Linear(width, 2 * width)
        self.widen, self.narrow = StepLinear(width, 2 * width), StepLinear(2 * width, width)
        self.dropout = Dropout(settings.dropout)

    def project_image(self, regions: Tensor, mask: Tensor | None) -> ImageKeysValues:
        keys, values = self.image_in(regions).unflatten(2, (2, self.heads, -1)).permute(2, 0, 3, 1, 4).contiguous()
        return ImageKeysValues(keys * keys.shape[-1] ** -0.5, values, mask)

    def forward(
        self, x: Tensor, self_attention: Callable[[Tensor], Tensor], image: ImageKeysValues, rows: ActiveCaptions
    ) -> tuple[Tensor, Tensor]:
        """The new (N, H) tokens, and the attention weights (B, heads, captions, K) on the image.

        `self_attention` takes each token's query, key and value, and attends to the words so far.
        """
        projected = self.words_in(self.norms[0](x)).view(len(x), 3, self.heads, -1)
        x = x + self.dropout(self.words_out(self_attention(projected)))

        queries = rows.to_images(self.image_query(self.norms[1](x)), len(image.keys))
        scores = queries.unflatten(2, (self.heads, -1)).transpose(1, 2) @ image.keys.mT
        if image.mask is not None:
            scores = scores.masked_fill(~image.mask[:, None, None], -torch.inf)
        weights = scores.softmax(3)
        context = rows.from_images((weights @ image.values).transpose(1, 2).flatten(2))
        x = x + self.dropout(self.image_out(context))

        feed_forward = self.narrow(self.widen(self.norms[2](x)).relu())
        return x + self.dropout(feed_forward), weights


class Transformer(Decoder):
    levels = (POOLED, GRID)
    is_parallel = True

    def __init__(self, settings: DecoderSettings, shapes: Shapes) -> None:
        super().__init__(settings, shapes)
        width = settings.width
        if width % (2 * settings.heads):
            raise UserError(f"decoder.width={width} must be a multiple of twice decoder.heads={settings.heads}.")
        self.pooled = ImageMap(POOLED, shapes, width, settings.feature_dropout)
        self.grid = ImageMap(GRID, shapes, width, settings.feature_dropout)
        self.image_norm, self.output_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.blocks = nn.ModuleList(Block(settings) for _ in range(settings.layers))
        self.frequencies = nn.Buffer(torch.logspace(0, -3, width // 2), persistent=False)

    def encode(self, features: Features) -> Memory:
        pooled, (grid, mask) = self.pooled(features).vectors, self.grid(features)
        regions = self.image_norm(torch.cat([pooled, grid], 1))
        mask = None if mask is None else F.pad(mask, (1, 0), value=True)
        return Memory(pooled[:, 0], [block.project_image(regions, mask) for block in self.blocks])  # type: ignore[operator]

    def start(self, memory: Memory, rows: ActiveCaptions) -> State:
        """Each block's keys and values of the words so far, (N, heads, t, d)."""
        _, heads, _, size = memory.blocks[0].keys.shape
        return (memory.blocks[0].keys.new_zeros(len(rows), heads, 0, size),) * (2 * len(self.blocks))

    def step(self, memory: Memory, rows: ActiveCaptions, words: Tensor, state: State) -> Step:
        old_cache = iter(state)
        new_cache: list[Tensor] = []

        def self_attention(projected: Tensor) -> Tensor:
            query, *new = projected[..., None, :].unbind(1)
            keys, values = (torch.cat([next(old_cache), part], 2) for part in new)
            new_cache.extend((keys, values))
            return attend(query, keys, values).flatten(1)

        output, weights = self._run(memory, rows, words, words.new_full((1,), state[0].shape[2]), self_attention)
        return Step(output, tuple(new_cache), {GRID: rows.from_images(weights.detach().mean(1))[:, 1:]})

    def parallel_outputs(self, memory: Memory, captions: Tensor, packed: Packed) -> Tensor:
        def self_attention(projected: Tensor) -> Tensor:
            queries, keys, values = packed.unpack(projected).permute(2, 0, 3, 1, 4)
            attended = attend(queries, keys, values, is_causal=True)
            return attended.transpose(1, 2).flatten(0, 1).index_select(0, packed.places).flatten(1)

        rows, positions = ActiveCaptions.at(packed.places, captions[0].numel()), packed.places % captions.shape[2]
        return self._run(memory, rows, packed.pack(last_words(captions)), positions, self_attention)[0]

    def _run(
        self,
        memory: Memory,
        rows: ActiveCaptions,
        words: Tensor,
        positions: Tensor,
        self_attention: Callable[[Tensor], Tensor],
    ) -> tuple[Tensor, Tensor]:
        angles = positions[:, None] * self.frequencies
        x = self.embed(words) + torch.cat([angles.sin(), angles.cos()], 1) / 2 + rows.of(memory.pooled)
        for block, image in zip(self.blocks, memory.blocks, strict=True):
            x, weights = block(x, self_attention, image, rows)
        return self.dropout(self.output_norm(x)), weights


def attend(queries: Tensor, keys: Tensor, values: Tensor, is_causal: bool = False) -> Tensor:
    """All are (N, heads, t, d). On a CPU, the fused kernel's backward pass is slow on sequences as short as these."""
    if not queries.is_cpu:
        return F.scaled_dot_product_attention(queries, keys, values, is_causal=is_causal)
    if queries.shape[2] == 1:  # each step has another shape, and a product would first be compiled for it
        weights = ((queries * keys).sum(3, keepdim=True) * queries.shape[-1] ** -0.5).softmax(2)
        return (weights * values).sum(2, keepdim=True)
    scores = queries @ keys.mT * queries.shape[-1] ** -0.5
    if is_causal:
        scores = scores + scores.new_full(scores.shape[2:], -torch.inf).triu(1)
    return scores.softmax(3) @ values
