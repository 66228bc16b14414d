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
        """(N, key heads, group, d) queries, which are scaled already, and (N, key heads, d) keys and values."""


def take_over_attention(language_model: Any) -> None:
    """From now on, each call needs an `attention`. The library builds no mask for a name that it has none for."""
    AttentionInterface.register("captionrl", _attend)
    language_model.set_attn_implementation("captionrl")


def _attend(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, _: None, *, attention: Attention, **options: Any
) -> tuple[Tensor, None]:
    """(1, heads, N, d) to (1, N, heads, d). Heads that share their keys make a group, which is one product."""
    count, length = attention.token_count, query.shape[2]
    queries, keys, values = (each[0, :, :count].transpose(0, 1).to(value.dtype) for each in (query, key, value))
    queries = queries.unflatten(1, (keys.shape[1], -1)) * (options.get("scaling") or query.shape[3] ** -0.5)
    attended = attention(layer, queries, keys, values).flatten(1, 2)[None]
    return attended if count == length else F.pad(attended, (0, 0, 0, 0, 0, length - count)), None


class WithinImage(Attention):
    """The tokens stand at the `filled` places of a (B, L) table. `sees` is (B, L, the places of `earlier` and L)."""

    def __init__(
        self, filled: Tensor, sees: Tensor, earlier: Cache | None = None, keep_in: Cache | None = None
    ) -> None:
        self.shape, self.places = filled.shape, filled.flatten().nonzero()[:, 0]
        self.sees, self.earlier, self.keep_in, self.token_count = sees, earlier, keep_in, len(self.places)
        self._bias: Tensor | None = None

    def __call__(self, layer: nn.Module, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        seen = KeysValues(self._in_table(keys), self._in_table(values))
        if self.keep_in is not None:
            seen = self.keep_in[layer] = KeysValues(seen.keys.contiguous(), seen.values.contiguous())
        if self.earlier is not None:
            seen = self.earlier[layer].followed_by(seen)
        if self._bias is None:  # the same for every layer
            self._bias = torch.where(self.sees, 0.0, -torch.inf).to(values.dtype)
            self._bias = self._bias.repeat_interleave(queries.shape[2], 1)[:, None]
        attended = _softmax_attention(self._in_table(queries).flatten(2, 3), seen, self._bias)
        table = attended.unflatten(2, (self.shape[1], -1)).transpose(1, 2).flatten(0, 1)
        return table if len(table) == len(self.places) else table.index_select(0, self.places)

    def _in_table(self, flat: Tensor) -> Tensor:
        """(N, key heads, ...) to (B, key heads, L, ...)."""
        if len(flat) < self.shape.numel():
            flat = flat.new_zeros(self.shape.numel(), *flat.shape[1:]).index_copy_(0, self.places, flat)
        return flat.unflatten(0, self.shape).transpose(1, 2)


def _softmax_attention(queries: Tensor, seen: KeysValues, bias: Tensor) -> Tensor:
    """In bf16 on a CPU as plain products, since there the fused kernel is no faster than in fp32."""
    if queries.is_cpu and queries.dtype == torch.bfloat16 and seen.keys.shape[2] ** 2 <= MOST_SCORES:
        return (queries @ seen.keys.mT + bias).softmax(3) @ seen.values
    return F.scaled_dot_product_attention(queries, *seen, bias, scale=1)


class NextToken(Attention):
    """One token for each of `rows`. It sees its image's prompt, of which there is one copy, and its own caption."""

    def __init__(self, rows: ActiveCaptions, prompts: Cache, prompt_mask: Tensor, captions: Cache) -> None:
        self.rows, self.prompts, self.earlier, self.images = rows, prompts, captions, len(prompt_mask)
        self.is_padding, self.token_count = ~rows.of(prompt_mask)[:, None, None], len(rows)
        self.captions: Cache = {}  # with this token

    def __call__(self, layer: nn.Module, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        prompt, own = self.prompts[layer], KeysValues(keys[:, :, None], values[:, :, None])
        own = self.captions[layer] = self.earlier[layer].followed_by(own) if self.earlier else own
        of_prompt = self._times_own_image(queries, prompt.keys.mT).masked_fill(self.is_padding, -torch.inf)
        weights = torch.cat([of_prompt, queries @ own.keys.mT], 3).softmax(3)
        on_prompt, on_own = weights.tensor_split([of_prompt.shape[3]], 3)
        return self._times_own_image(on_prompt, prompt.values) + on_own @ own.values

    def _times_own_image(self, per_row: Tensor, per_image: Tensor) -> Tensor:
        """(N, key heads, group, J) times (B, key heads, J, K). The rows go to their images."""
        table = self.rows.to_images(per_row.flatten(1), self.images).unflatten(2, per_row.shape[1:])
        product = table.transpose(1, 2).flatten(2, 3) @ per_image
        return self.rows.from_images(product.unflatten(2, (self.rows.per_image, -1)).transpose(1, 2))
