"""Any timm model as a source of pooled features and grids."""

from collections.abc import Container
from typing import Any

import timm
import torch
from timm.data.config import resolve_model_data_config
from timm.models import group_parameters
from torch import Tensor, nn

from captionrl.encoders.spec import HUB, RANDOM_WEIGHTS
from captionrl.errors import UserError, unknown


class TimmBackbone(nn.Module):
    def __init__(self, name: str, weights: str | None, image_size: int | None) -> None:
        super().__init__()
        model = _create(name, weights, num_classes=0)
        self.data_config = resolve_model_data_config(model)
        self.image_size: int = image_size or self.data_config["input_size"][-1]
        if model.pretrained_cfg.get("fixed_input_size") and self.image_size != self.data_config["input_size"][-1]:
            model = _create(name, weights, num_classes=0, img_size=self.image_size)
        self.has_head = hasattr(model, "forward_intermediates")
        self.model = model if self.has_head else _create(name, weights, features_only=True)
        self.depths = _depths(model) if self.has_head else {}

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The pooled feature (B, D), and two feature maps (B, D, H, W) with the deeper one first."""
        if self.has_head:
            final, (fine, grid) = self.model.forward_intermediates(pixels, **self.depths)
            return self.model.forward_head(final, pre_logits=True), grid, fine
        *_, fine, grid = self.model(pixels)
        return grid.mean((2, 3)), grid, fine

    def last_blocks(self, count: int, among: Container[nn.Parameter]) -> list[nn.Parameter]:
        """Their weights, with those of any norm after them. The blocks are timm's groups for layer-wise rates."""
        if not hasattr(self.model, "group_matcher"):
            raise UserError("timm does not say which blocks this encoder has, so it cannot train. Choose another.")
        groups = group_parameters(self.model, self.model.group_matcher(coarse=False))
        weights: list[nn.Parameter] = []
        for number in sorted(groups, reverse=True):
            if count:
                group = [weight for weight in map(self.model.get_parameter, groups[number]) if weight in among]
                weights += group
                count -= any(weight.ndim > 1 for weight in group)
        return weights


def _depths(model: Any) -> dict[str, Any]:
    """Which two feature maps to take: those of the last two stages.

    A plain vision transformer has blocks instead of stages. Its last two blocks are nearly alike, so the first map
    comes from two thirds of the way up.
    """
    strides = [stage["reduction"] for stage in model.feature_info]
    if len(set(strides)) > 1:
        return {"indices": [-2, -1]}
    # Without the final norm, a few tokens are far larger than all the others.
    return {"indices": [2 * len(strides) // 3 - 1, -1], "norm": True}


def _create(name: str, weights: str | None, **options: Any) -> Any:
    if ":" not in name and not timm.is_model(name):
        raise unknown("encoder", name, timm.list_models() + timm.list_pretrained())
    if weights and weights.startswith(HUB):
        owner, repository, file = weights.removeprefix(HUB).split("/", 2)
        options["pretrained_cfg_overlay"] = {"hf_hub_id": f"{owner}/{repository}", "hf_hub_filename": file}
    elif weights not in (None, RANDOM_WEIGHTS):
        options["pretrained_cfg_overlay"] = {"file": weights}
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # random weights must be the same when the model captions later
            return timm.create_model(name, pretrained=weights != RANDOM_WEIGHTS, **options)
    except Exception as error:  # timm passes on whatever the hub, the network or the file format raised
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Could not load the encoder '{name}': {reason}\n"
            "Choose another with encoder=NAME, or name a file of its weights with encoder_weights=FILE."
        ) from error
