"""peft's LoRA on a language model's linear maps, with a shorter forward pass."""

from typing import Any

import peft
import torch.nn.functional as F
from torch import Tensor, nn

ADAPTER = "default"


class FusedLoraLinear(peft.tuners.lora.Linear):
    """Adds the scaled update in place, inside its matrix product, which saves three passes over the output."""

    def forward(self, x: Tensor, *_: Any, **__: Any) -> Tensor:
        down: Any = self.lora_A[ADAPTER]
        up: Any = self.lora_B[ADAPTER]
        rows = x.flatten(0, -2)
        result = self.base_layer(rows)
        result.addmm_(F.linear(rows, down.weight), up.weight.T.to(result.dtype), alpha=self.scaling[ADAPTER])
        return result.unflatten(0, x.shape[:-1])


def add_lora(language_model: Any, layers: list[nn.Module], rank: int, alpha: int) -> None:
    """To every linear map in `layers`. Its weights are in full precision: bf16 would round small updates away."""
    in_layers = {module for layer in layers for module in layer.modules() if isinstance(module, nn.Linear)}
    names = [name for name, module in language_model.named_modules() if module in in_layers]
    config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=names)
    peft.inject_adapter_in_model(config, language_model, ADAPTER)
    for module in language_model.modules():
        if type(module) is peft.tuners.lora.Linear:
            module.lora_A.float()
            module.lora_B.float()
            module.__class__ = FusedLoraLinear
