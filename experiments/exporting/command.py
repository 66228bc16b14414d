"""What `captionrl export` does."""

import shutil
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from captionrl.captioner import load_for_decoding
from captionrl.checkpoint import checkpoint_path
from captionrl.encoders import READY
from captionrl.errors import UserError
from captionrl.exported import write_exported
from captionrl.runtime.progress import notice
from experiments.config.keys import apply
from experiments.exporting.card import model_card, transformers_caveat


@dataclass
class ExportKeys:
    decoder: str | None = None  # file.py:Class, for a model with a decoder of your own
    encoder_weights: str | None = None  # where that file lies now


def export_run(run: Path, folder: Path, overrides: Mapping[str, Any]) -> Path:
    """The folder appears only once it is whole."""
    keys: ExportKeys = apply(ExportKeys, overrides)
    checkpoint, folder = checkpoint_path(run), folder.expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"There already is {folder}. Remove it, or name a new folder with -o.")
    model = load_for_decoding(checkpoint, keys.decoder, keys.encoder_weights, {})
    if model.encoder.name == READY:
        raise UserError(f"{run} was trained on ready features, so an exported model could not read images.")
    partial = folder.with_name(f".{folder.name}.{uuid.uuid4().hex}.partial")
    partial.mkdir(parents=True)
    try:
        write_exported(model, partial)
        (partial / "README.md").write_text(model_card(model, checkpoint, folder.name), "utf-8")
        partial.replace(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    if caveat := transformers_caveat(model):
        notice(caveat)
    return folder
