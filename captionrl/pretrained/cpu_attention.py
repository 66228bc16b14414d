"""Attention in bf16 on a CPU as plain matrix products, where torch's fused kernel is no faster than in fp32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
lazy from transformers import AttentionInterface, AttentionMaskInterface
lazy from transformers.integrations.sdpa_attention import sdpa_attention_forward
lazy from transformers.masking_utils import sdpa_mask

MOST_SCORES = 2**16  # queries × keys of one head; beyond that, the fused kernel's saving of memory matters more


def speed_up_tower(model: Any) -> None:
    """With AMX, the fused kernel is four times as fast as plain products, so it stays."""
    is_fused = getattr(getattr(model.config, "vision_config", None), "_attn_implementation", None) == "sdpa"
    if is_fused and not torch.cpu.get_capabilities().get("amx_bf16"):
        model.set_attn_implementation({"vision_config": _register(attention_by_head)})


def speed_up_language_model(language_model: Any) -> None:
    language_model.set_attn_implementation(_register(grouped_attention))


def _register(attention: Callable[..., tuple[Tensor, None]]) -> str:
    name = f"captionrl_{attention.__name__}"
    AttentionInterface.register(name, attention)
    AttentionMaskInterface.register(name, sdpa_mask)
    return name


def grouped_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """(B, heads, L, d) to (B, L, heads, d), under a boolean mask. Heads that share their keys are one product."""
    (rows, heads, queries, width), (key_heads, keys) = query.shape, key.shape[1:3]
    is_plain = options.get("position_bias") is None and queries * keys <= MOST_SCORES
    if not (value.is_cpu and value.dtype == torch.bfloat16 and is_plain):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    grouped = (query * (options.get("scaling") or width**-0.5)).reshape(rows, key_heads, -1, width)
    hidden = torch.where(attention_mask, 0.0, -torch.inf).to(value.dtype)
    weights = ((grouped @ key.mT).view(rows, heads, queries, keys) + hidden).softmax(-1)
    attended = weights.view(rows, key_heads, -1, keys) @ value
    return attended.view(rows, heads, queries, -1).transpose(1, 2).contiguous(), None


def attention_by_head(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """(B, heads, K, d) to (B, K, heads, d). One head's scores stay in the core's cache between its two products."""
    is_causal = options.get("is_causal", getattr(module, "is_causal", True))
    is_plain = not is_causal and query.shape == key.shape and options.get("position_bias") is None
    sees_all = attention_mask is None or (attention_mask.dtype == torch.bool and bool(attention_mask.all()))
    if not (query.is_cpu and query.dtype == torch.bfloat16 and is_plain and sees_all):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    scaled = query * (options.get("scaling") or query.shape[-1] ** -0.5)
    heads = zip(*(each.contiguous().flatten(0, 1) for each in (scaled, key, value)), strict=True)
    attended = torch.stack([(q @ k.T).softmax(1) @ v for q, k, v in heads])
    return attended.view(query.shape).transpose(1, 2).contiguous(), None
