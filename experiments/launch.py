"""Starting the ranks once for a whole command, and a Trainer for each stage on them."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import pytorch_lightning as pl
from lightning_fabric import Fabric
from lightning_fabric.utilities.exceptions import MisconfigurationException
from lightning_fabric.utilities.warnings import PossibleUserWarning

from captionrl.errors import UserError

HARDWARE = {"accelerator": "auto", "devices": 1, "num_nodes": 1}
TRAINER_DEFAULTS = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "enable_progress_bar": False,
    "num_sanity_val_steps": 0,
    "log_every_n_steps": 20,
    "inference_mode": False,
}


def launch(trainer: Mapping[str, Any]) -> Fabric:
    """The ranks exist from here on, so that they can share the work that comes before any Trainer."""
    _quieten_lightning()
    try:
        fabric = Fabric(**{name: trainer.get(name, default) for name, default in HARDWARE.items()})
    except (MisconfigurationException, ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"Bad trainer setting: {error}") from error
    fabric.launch()
    return fabric


def make_trainer(settings: Mapping[str, Any], callbacks: Sequence[pl.Callback] = (), **fixed: Any) -> pl.Trainer:
    _quieten_lightning()
    try:
        options = HARDWARE | TRAINER_DEFAULTS | dict(settings)
        return pl.Trainer(**options, **fixed, callbacks=list(callbacks), use_distributed_sampler=False)  # type: ignore[arg-type]
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise UserError(f"Bad trainer setting: {error}") from error


def _quieten_lightning() -> None:
    """Its tips and its own deprecations are nothing that a user of a recipe can act on."""
    for library in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(library).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", module="pytorch_lightning.utilities._pytree")
