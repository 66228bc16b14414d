"""A decoder together with its encoder, whose last blocks train. It reads stored pixels in place of stored features."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from captionrl.encoders import Encoder, EncoderSpec
from captionrl.errors import UserError
from captionrl.features import PIXELS, Features, Level
from captionrl.images.augmentation import augmented
from captionrl.networks.base import Shapes
from captionrl.networks.decoders.base import DecoderSettings
from captionrl.networks.rows import ActiveCaptions
from captionrl.policies import SOFTMAX, Distribution, Policy, Samples, Step


class TunedEncoderPolicy(Policy):
    """Its state holds the whole backbone, so loading it needs no other file."""

    levels = (PIXELS,)

    def __init__(self, settings: DecoderSettings, shapes: Shapes, kind: type[Policy], options: dict[str, Any]) -> None:
        super().__init__(settings, shapes)
        assert shapes.encoder is not None
        self.encoder = Encoder(EncoderSpec(**shapes.encoder))
        if not kind.levels:
            raise UserError(f"{kind.__name__} reads no level of the image, so its encoder cannot train.")
        widths = _unfreeze_last_blocks(self.encoder, kind.levels, settings.encoder_blocks)
        self.decoder = kind(settings, replace(shapes, features=widths), **options)
        self.tokenizer = self.decoder.tokenizer

    def train(self, mode: bool = True) -> Self:
        """BatchNorm keeps its statistics, so that an image's features do not depend on its batch or rank."""
        super().train(mode)
        self.encoder.eval()
        return self

    def parameter_groups(self, lr: float) -> list[dict[str, Any]]:
        tuned = [weight for weight in self.encoder.parameters() if weight.requires_grad]
        return [*self.decoder.parameter_groups(lr), {"params": tuned, "lr": lr * self.settings.encoder_lr_factor}]

    def decoder_features(self, features: Features) -> Features:
        images = features[PIXELS].vectors.unflatten(1, (self.encoder.size, -1)).movedim(-1, 1).float() / 255
        levels = self.encoder.levels_of(augmented(images) if self.training and self.settings.augment else images)
        return {name: Level(levels[name]) for name in self.decoder.levels}

    def encode(self, features: Features) -> Any:
        return self.decoder.encode(self.decoder_features(features))

    def start(self, memory: Any, rows: ActiveCaptions) -> Any:
        return self.decoder.start(memory, rows)

    def step(self, memory: Any, rows: ActiveCaptions, tokens: Tensor, state: Any) -> Step:
        return self.decoder.step(memory, rows, tokens, state)

    def logits(self, output: Tensor) -> Tensor:
        return self.decoder.logits(output)

    def reorder(self, state: Any, index: Tensor) -> Any:
        return self.decoder.reorder(state, index)

    def start_at_frequencies(self, word_counts: Tensor) -> None:
        self.decoder.start_at_frequencies(word_counts)

    def sample(
        self, features: Features, per_image: int, max_length: int, distribution: Distribution = SOFTMAX
    ) -> Samples:
        return self.decoder.sample(self.decoder_features(features), per_image, max_length, distribution)

    def score(self, features: Features, captions: Tensor, distribution: Distribution = SOFTMAX) -> Tensor:
        return self.decoder.score(self.decoder_features(features), captions, distribution)

    def score_references(
        self, features: Features, captions: Tensor, smoothing: float = 0.0, scheduled_sampling: float = 0.0
    ) -> Tensor:
        return self.decoder.score_references(self.decoder_features(features), captions, smoothing, scheduled_sampling)


def _unfreeze_last_blocks(encoder: Encoder, levels: Sequence[str], count: int) -> dict[str, int]:
    """Returns each level's width. Only weights that the levels depend on count, which may leave a head out."""
    weights = list(encoder.requires_grad_(True).parameters())
    with torch.enable_grad():
        example = encoder.levels_of(torch.zeros(1, 3, encoder.size, encoder.size))
        gradients = torch.autograd.grad([example[level].sum() for level in levels], weights, allow_unused=True)
    used = {weight for weight, gradient in zip(weights, gradients, strict=True) if gradient is not None}
    backbone: Any = encoder.requires_grad_(False).backbone
    for weight in backbone.last_blocks(count, used):
        weight.requires_grad_(True)
    return {level: example[level].shape[2] for level in levels}
