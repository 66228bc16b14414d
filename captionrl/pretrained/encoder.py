"""Runs a pretrained model's vision tower once for each image, and gives what its language model will be fed.

On the fast path, that is the embedded prompt with the image's vectors in it, and each place's position. They are
caught on their way into the language model, so no family's own way of merging them is written again here.
A family whose language model needs more than that takes the plain path, where the picture itself is stored.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from captionrl.encoders.spec import EncoderSpec
from captionrl.errors import UserError
from captionrl.features import INPUTS, LAYOUT, POOLED, Level
from captionrl.images.loading import load_image
from captionrl.networks.rows import ActiveCaptions
from captionrl.pretrained.cpu_tower import speed_up_tower
from captionrl.pretrained.digits import to_digits
from captionrl.pretrained.fast_path import FastPath
from captionrl.pretrained.loading import fastest_dtype, load_model, load_processor, transformer_layers
from captionrl.pretrained.prompts import Prompter, on_device
from captionrl.runtime.progress import notice

LONGEST_SIDE = 1024  # larger photos are scaled down first, unless image_size says otherwise
TOLERANCE = 0.02
ROUNDING_IN_BF16 = 0.15  # other kernels round otherwise, which moves SmolVLM's logits by 0.03 of their norm
PLAIN_ARGUMENTS = {"inputs_embeds", "attention_mask", "position_ids"}


class _Caught(Exception):
    """Stops the forward pass where the language model begins."""


class PretrainedEncoder(nn.Module):
    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__()
        assert spec.prompt is not None and spec.weights_digest is not None
        self.model = load_model(spec.name, spec.weights_digest, fastest_dtype())
        speed_up_tower(self.model)
        self.prompter = Prompter(load_processor(spec.name, spec.weights_digest), self.model.config, spec.prompt)
        self.spec = spec
        if spec.fast is None:
            self.spec = replace(spec, fast=self._takes_fast_path())
            if not self.spec.fast:
                notice(
                    f"{spec.name} takes the plain path: its language model needs more than an embedded prompt. "
                    "The results are the same, but every step runs its vision tower and prompt again."
                )
        if self.spec.fast:  # the language layers never run here, and may not fit the device
            for layer in transformer_layers(self.model.get_decoder()):
                for name, _ in list(layer.named_children()):
                    delattr(layer, name)

    def encode(self, sources: Sequence[Path | Image.Image]) -> Iterator[dict[str, Tensor] | UserError]:
        """Each image's (K, D) levels in order, or the error that reading it gave. An image is a large batch already."""
        for source in sources:
            try:
                image = load_image(source)
            except UserError as error:
                yield error
                continue
            image.thumbnail((self.spec.image_size or LONGEST_SIDE,) * 2, Image.Resampling.BICUBIC, reducing_gap=None)
            yield self._levels(image)

    @torch.no_grad()
    def _levels(self, image: Image.Image) -> dict[str, Tensor]:
        inputs = on_device(self.prompter.inputs(image), self.model)
        if not self.spec.fast:
            pixels, size = torch.from_numpy(np.array(image)).flatten(0, 1), torch.tensor([image.size])
            levels = {INPUTS: pixels, LAYOUT: to_digits(size), POOLED: self._pooled_by_tower(inputs)}
            return {name: values.to(self.model.device).half() for name, values in levels.items()}
        return self._embedded_levels(inputs, self._language_arguments(inputs))

    def _embedded_levels(self, inputs: dict[str, Tensor], arguments: dict[str, Any]) -> dict[str, Tensor]:
        embedded, positions = arguments["inputs_embeds"][0], arguments.get("position_ids")
        if positions is None:
            positions = torch.arange(len(embedded), device=embedded.device)
        of_image = inputs["input_ids"][0] == self.model.config.image_token_id
        layout = to_digits(positions.reshape(-1, len(embedded)).T)  # Qwen-VL gives each place three positions
        return {INPUTS: embedded.half(), LAYOUT: layout.half(), POOLED: embedded[of_image].float().mean(0)[None].half()}

    def _pooled_by_tower(self, inputs: dict[str, Tensor]) -> Tensor:
        outputs: list[Any] = []
        with self.model.get_encoder("image").register_forward_hook(lambda _, __, output: outputs.append(output)):
            self.model(**inputs)
        return outputs[0][0].flatten(0, -2).float().mean(0, keepdim=True)

    def _language_arguments(self, inputs: dict[str, Tensor]) -> dict[str, Any]:
        caught: dict[str, Any] = {}

        def catch(_: nn.Module, positional: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            caught.update(keywords, positional=positional or None)
            raise _Caught

        with self.model.get_decoder().register_forward_pre_hook(catch, with_kwargs=True), suppress(_Caught):
            self.model(**inputs, **({} if self.prompter.is_blip else {"use_cache": False}))
        return caught

    @torch.no_grad()
    def _takes_fast_path(self) -> bool:
        """Whether the language model and its head, given only the embedded prompt, predict as the whole model does."""
        model, config = self.model, self.model.config.get_text_config(decoder=True)
        inputs = on_device(self.prompter.inputs(Image.linear_gradient("L").convert("RGB")), model)
        arguments = self._language_arguments(inputs)
        given = {name for name, value in arguments.items() if isinstance(value, Tensor | list | tuple | dict)}
        window = getattr(config, "sliding_window", None)
        layer_types = getattr(config, "layer_types", None) or ["sliding_attention" if window else "full_attention"]
        if (
            "inputs_embeds" not in given
            or not given <= PLAIN_ARGUMENTS
            or set(layer_types) != {"full_attention"}
            or config._attn_implementation != "sdpa"
            or not model.get_decoder().is_backend_compatible()  # it lets a caller supply the attention
            or not hasattr(model.config, "image_token_id")
        ):
            return False
        expected, levels = model(**inputs).logits[0, -2:], self._embedded_levels(inputs, arguments)
        try:
            hidden = model.get_decoder()(
                inputs_embeds=arguments["inputs_embeds"], position_ids=arguments.get("position_ids")
            ).last_hidden_state
            by_library = model.get_output_embeddings()(hidden)[0, -2:]
            by_us = self._last_logits_on_fast_path(levels, inputs["input_ids"][0, -1:])
            allowed = ROUNDING_IN_BF16 if model.dtype == torch.bfloat16 else TOLERANCE
            return _relative_error(by_library, expected) <= TOLERANCE and _relative_error(by_us, expected) <= allowed
        except RuntimeError, TypeError, AttributeError:  # its layers do not work as the fast path assumes
            return False
        finally:
            model.get_decoder().set_attn_implementation("sdpa")

    def _last_logits_on_fast_path(self, levels: dict[str, Tensor], last_token: Tensor) -> Tensor:
        """(2, V), before and after the prompt's last token, which is fed as a step. It is the second of two images."""
        path, rows = FastPath(self.model), ActiveCaptions.every(2, 1, last_token.device)
        memory = path.encode({name: Level(levels[name][:-1].expand(2, -1, -1)) for name in (INPUTS, LAYOUT)})
        before, state = path.step(memory, rows, last_token.expand(2), path.start(memory, rows))
        after, _ = path.step(memory, rows, last_token.expand(2), state)
        return path.head(torch.stack([before[1], after[1]]))


def _relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found.float() - expected.float()).norm() / expected.float().norm())
