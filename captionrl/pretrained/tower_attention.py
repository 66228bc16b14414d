"""Attention for a vision tower in bf16 on a CPU, where torch's fused kernel is no faster than in fp32."""

from typing import Any

import torch
from torch import Tensor, nn
lazy from transformers import AttentionInterface, AttentionMaskInterface
lazy from transformers.integrations.sdpa_attention import sdpa_attention_forward
lazy from transformers.masking_utils import sdpa_mask

NAME = "captionrl_by_head"


def speed_up_tower(model: Any) -> None:
    if getattr(getattr(model.config, "vision_config", None), "_attn_implementation", None) == "sdpa":
        AttentionInterface.register(NAME, attention_by_head)
        AttentionMaskInterface.register(NAME, sdpa_mask)
        model.set_attn_implementation({"vision_config": NAME})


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
