"""A vision tower's attention and activation in the forms that run fastest on a CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
lazy from transformers import AttentionInterface, AttentionMaskInterface
lazy from transformers.activations import GELUTanh
lazy from transformers.integrations.sdpa_attention import sdpa_attention_forward
lazy from transformers.masking_utils import sdpa_mask

from captionrl.runtime.precision import has_bf16

BY_HEAD = "captionrl_by_head"


def speed_up_tower(model: Any) -> None:
    is_fused = getattr(getattr(model.config, "vision_config", None), "_attn_implementation", None) == "sdpa"
    # With AMX, the fused kernel is four times as fast as plain products, so it stays.
    if is_fused and not torch.cpu.get_capabilities().get("amx_bf16"):
        AttentionInterface.register(BY_HEAD, attention_by_head)
        AttentionMaskInterface.register(BY_HEAD, sdpa_mask)
        model.set_attn_implementation({"vision_config": BY_HEAD})
    for mlp in list(model.get_encoder("image").modules()):
        children = {name: type(child) for name, child in mlp.named_children()}
        if children == {"fc1": nn.Linear, "activation_fn": GELUTanh, "fc2": nn.Linear}:  # as in SigLIP
            mlp.fc1.__class__, mlp.activation_fn = LinearWithGelu, nn.Identity()


class LinearWithGelu(nn.Linear):
    """oneDNN applies GELU inside the product. torch's own kernel for its tanh form takes 40% of that product's time."""

    def forward(self, inputs: Tensor) -> Tensor:
        is_native = inputs.dtype == torch.float32 or has_bf16(inputs.device)
        if inputs.is_cpu and is_native and torch.backends.mkldnn.is_available() and not torch.is_grad_enabled():
            return torch.ops.mkldnn._linear_pointwise(inputs, self.weight, self.bias, "gelu", [], "tanh")
        return F.gelu(super().forward(inputs), approximate="tanh")


def attention_by_head(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """(B, heads, K, d) to (B, K, heads, d). In bf16 as plain products, as the fused kernel is no faster than in fp32.

    One head's scores stay in the core's cache between its two products.
    """
    is_causal = options.get("is_causal", getattr(module, "is_causal", True))
    is_plain = not is_causal and query.shape == key.shape and options.get("position_bias") is None
    sees_all = attention_mask is None or (attention_mask.dtype == torch.bool and bool(attention_mask.all()))
    if not (query.is_cpu and query.dtype == torch.bfloat16 and is_plain and sees_all):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    scaled = query * (options.get("scaling") or query.shape[-1] ** -0.5)
    heads = zip(*(each.contiguous().flatten(0, 1) for each in (scaled, key, value)), strict=True)
    attended = torch.stack([(q @ k.T).softmax(1) @ v for q, k, v in heads])
    return attended.view(query.shape).transpose(1, 2).contiguous(), None
