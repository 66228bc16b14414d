"""The language model's attention, for tokens that come as one flat sequence, with one copy of each prompt.

Only attention needs to know which image and caption a token belongs to. So the library's layers run on the flat
sequence, and hand their queries, keys and values to the `Attention` that came with the call.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
lazy from transformers import AttentionInterface

from captionrl.networks.rows import ActiveCaptions

MOST_SCORES = 2**16  # queries × keys of one head; beyond that, the fused kernel's saving of memory matters more


class KeysValues(NamedTuple):
    keys: Tensor  # (rows, key heads, places, d)
    values: Tensor

    def followed_by(self, later: KeysValues) -> KeysValues:
        return KeysValues(torch.cat([self.keys, later.keys], 2), torch.cat([self.values, later.values], 2))


type Cache = dict[nn.Module, KeysValues]  # by attention layer


class Attention(ABC):
    token_count: int  # N; the sequence may go on with rows that only round up its length

    @abstractmethod
    def __call__(self, layer: nn.Module, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """(N, heads, d) from such queries, which are scaled already, and (N, key heads, d) keys and values."""


def take_over_attention(language_model: Any) -> None:
    """From now on, each call needs an `attention`. The library builds no mask for a name that it has none for."""
    AttentionInterface.register("captionrl", _attend)
    language_model.set_attn_implementation("captionrl")


def _attend(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, _: None, *, attention: Attention, **options: Any
) -> tuple[Tensor, None]:
    """(1, heads, N, d) to (1, N, heads, d)."""
    count, length = attention.token_count, query.shape[2]
    queries, keys, values = (each[0, :, :count].transpose(0, 1).to(value.dtype) for each in (query, key, value))
    attended = attention(layer, queries * (options.get("scaling") or query.shape[3] ** -0.5), keys, values)[None]
    return attended if count == length else F.pad(attended, (0, 0, 0, 0, 0, length - count)), None


class WithinImage(Attention):
    """The tokens stand at the `filled` places of a (B, L) table. `sees` is (B, L, the places of `earlier` and L)."""

    def __init__(
        self, filled: Tensor, sees: Tensor, earlier: Cache | None = None, keep_in: Cache | None = None
    ) -> None:
        self.shape, self.places = filled.shape, filled.flatten().nonzero()[:, 0]
        self.sees, self.earlier, self.keep_in, self.token_count = sees, earlier, keep_in, len(self.places)

    def __call__(self, layer: nn.Module, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        seen = KeysValues(self._in_table(keys), self._in_table(values))
        if self.keep_in is not None:
            seen = self.keep_in[layer] = KeysValues(seen.keys.contiguous(), seen.values.contiguous())
        if self.earlier is not None:
            seen = self.earlier[layer].followed_by(seen)
        table = _masked_attention(self._in_table(queries), seen, self.sees[:, None]).transpose(1, 2).flatten(0, 1)
        return table if len(table) == len(self.places) else table.index_select(0, self.places)

    def _in_table(self, flat: Tensor) -> Tensor:
        """(N, heads, d) to (B, heads, L, d)."""
        if len(flat) < self.shape.numel():
            flat = flat.new_zeros(self.shape.numel(), *flat.shape[1:]).index_copy_(0, self.places, flat)
        return flat.unflatten(0, self.shape).transpose(1, 2)


def _masked_attention(queries: Tensor, seen: KeysValues, sees: Tensor) -> Tensor:
    (rows, heads, length, width), (key_heads, places) = queries.shape, seen.keys.shape[1:3]
    if not queries.is_cpu:  # with a mask, CUDA's fused kernels need keys for every head
        keys, values = (each.repeat_interleave(heads // key_heads, 1) for each in seen)
        return F.scaled_dot_product_attention(queries, keys, values, sees, scale=1)
    if queries.dtype != torch.bfloat16 or length * places > MOST_SCORES:
        return F.scaled_dot_product_attention(queries, *seen, sees, scale=1, enable_gqa=True)
    # In bf16, the fused kernel is no faster than in fp32. Heads that share their keys are one product.
    scores = (queries.reshape(rows, key_heads, -1, width) @ seen.keys.mT).view(rows, heads, length, places)
    weights = (scores + torch.where(sees, 0.0, -torch.inf).to(scores.dtype)).softmax(3)
    return (weights.view(rows, key_heads, -1, places) @ seen.values).view(rows, heads, length, -1)


class NextToken(Attention):
    """One token for each of `rows`. It sees its image's prompt, of which there is one copy, and its own caption.

    Both caches are in fp32, since bf16 would round large scores more coarsely than a fused kernel does.
    """

    def __init__(self, rows: ActiveCaptions, prompts: Cache, prompt_mask: Tensor, captions: Cache) -> None:
        self.rows, self.prompts, self.earlier, self.images = rows, prompts, captions, len(prompt_mask)
        self.is_padding, self.token_count = ~rows.of(prompt_mask)[:, None, None], len(rows)
        self.captions: Cache = {}  # with this token

    def __call__(self, layer: nn.Module, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        own = KeysValues(keys[:, :, None].float(), values[:, :, None].float())
        own = self.captions[layer] = self.earlier[layer].followed_by(own) if self.earlier else own
        prompt, grouped = self.prompts[layer], queries.float().unflatten(1, (keys.shape[1], -1))
        with torch.autocast(queries.device.type, enabled=False):
            of_prompt = self._times_own_image(grouped, prompt.keys.mT).masked_fill(self.is_padding, -torch.inf)
            weights = torch.cat([of_prompt, grouped @ own.keys.mT], 3).softmax(3)
            on_prompt, on_own = weights.tensor_split([of_prompt.shape[3]], 3)
            attended = self._times_own_image(on_prompt, prompt.values) + on_own @ own.values
        return attended.flatten(1, 2).to(values.dtype)

    def _times_own_image(self, per_row: Tensor, per_image: Tensor) -> Tensor:
        """(N, key heads, group, J) times (B, key heads, J, K). The rows go to their images."""
        table = self.rows.to_images(per_row.flatten(1), self.images).unflatten(2, per_row.shape[1:])
        product = table.transpose(1, 2).flatten(2, 3) @ per_image
        return self.rows.from_images(product.unflatten(2, (self.rows.per_image, -1)).transpose(1, 2))
