"""Finding and loading a pretrained model. Code that comes with a model is never run."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
lazy import transformers
lazy from transformers.modeling_layers import GradientCheckpointingLayer

from captionrl.errors import UserError
from captionrl.runtime.files import file_digest, value_digest
from captionrl.runtime.precision import has_bf16
lazy from captionrl.pretrained.tiny import tiny_model, tiny_processor

TINY = "tiny"  # a small model with random weights, for smoke tests


def require_libraries() -> None:
    if not all(map(importlib.util.find_spec, ("transformers", "peft"))):
        raise UserError(
            "Pretrained models need transformers and peft. Install them with: pip install transformers peft"
        )


def locate(model: str) -> str:
    """A folder as an absolute path, and any other name as it is."""
    folder = Path(model).expanduser()
    if model != TINY and folder.is_dir():
        return str(folder.resolve())
    if model.startswith(("/", ".", "~")):
        raise UserError(f"There is no folder {model}. Name a model's folder or its hub id with model=.")
    return model


def current_revision(model: str) -> str:
    """What identifies the weights and the processor: the hub's commit, or a digest of the folder's files."""
    require_libraries()
    if model == TINY:
        return TINY
    if (folder := Path(model)).is_absolute():
        return value_digest({file.name: file_digest(file) for file in sorted(folder.iterdir()) if file.is_file()})
    with _loading(model):
        return Path(str(transformers.utils.cached_file(model, "config.json"))).parent.name


def load_processor(model: str, revision: str) -> Any:
    require_libraries()
    if model == TINY:
        return tiny_processor()
    with _loading(model):
        return transformers.AutoProcessor.from_pretrained(model, **_pinned(model, revision))


def load_model(model: str, revision: str, dtype: torch.dtype) -> Any:
    """Frozen, and with dropout off."""
    require_libraries()
    if model == TINY:
        return tiny_model().to(dtype).requires_grad_(False).eval()
    if Path(model).is_absolute() and current_revision(locate(model)) != revision:
        raise UserError(f"The files in {model} have changed since training. Put the earlier model back.")
    with _loading(model):
        loaded = transformers.AutoModelForImageTextToText.from_pretrained(
            model, dtype=dtype, **_pinned(model, revision)
        )
    if any(getattr(each, "is_encoder_decoder", False) for each in (loaded.config, loaded.config.get_text_config())):
        raise UserError(f"{model} has an encoder-decoder language model. Choose a decoder-only one, such as SmolVLM.")
    return loaded.requires_grad_(False).eval()


def transformer_layers(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]


def fastest_dtype() -> torch.dtype:
    return torch.bfloat16 if has_bf16() else torch.float32


def _pinned(model: str, revision: str) -> dict[str, Any]:
    return {"trust_remote_code": False, "revision": "main" if Path(model).is_absolute() else revision}


@contextmanager
def _loading(model: str) -> Iterator[None]:
    progress_bars = transformers.utils.logging
    was_shown = progress_bars.is_progress_bar_enabled()
    progress_bars.disable_progress_bar()
    try:
        yield
    except Exception as error:  # transformers passes on whatever the hub, the network or the file format raised
        reason = " ".join(str(error).split())[:300]
        raise UserError(f"Could not load the model {model}: {reason}") from error
    finally:
        if was_shown:
            progress_bars.enable_progress_bar()
