"""Starting the ranks once for a whole command, and a Trainer for each stage on them."""

import copy
import inspect
import logging
import os
import signal
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from lightning_fabric import Fabric
from lightning_fabric.utilities.exceptions import MisconfigurationException
from lightning_fabric.utilities.warnings import PossibleUserWarning

from captionrl.errors import UserError, unknown
from captionrl.runtime.plugins.parts import find_part, make_part
from captionrl.runtime.precision import AUTO, BF16, FULL
from captionrl.runtime.progress import notice
from captionrl.runtime.termination import Terminated
from datamodules.features.extraction import RankShard
from experiments.config.plug_ins import LIGHTNING_PARTS, named_parts
from experiments.config.schema import PartSettings
from experiments.training.supervision import Supervisor
from lightning_modules.callbacks.resume import WholeCheckpoints
from lightning_modules.sharded_strategy import ShardedStrategy

HARDWARE = ("accelerator", "devices", "num_nodes")
STRATEGIES = ("auto", "ddp", "fsdp", "ddp_find_unused_parameters_true", "ddp_find_unused_parameters_false")
PRECISIONS = (FULL, BF16, "16-mixed")
TRAINER_DEFAULTS = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
    "log_every_n_steps": 20,
    "inference_mode": False,
    "precision": FULL,
}
WHOLE_NUMBERS = {  # and the least of each; -1 is Lightning's "no limit"
    **dict.fromkeys(("accumulate_grad_batches", "log_every_n_steps", "check_val_every_n_epoch"), 1),
    **dict.fromkeys(("max_epochs", "max_steps", "min_epochs", "min_steps"), -1),
}
MAY_BE_NULL = ("check_val_every_n_epoch", "max_epochs", "min_epochs", "min_steps")
LIGHTNING_LOGS = ("pytorch_lightning", "lightning_fabric")
LIGHTNING_REFUSALS = (MisconfigurationException, ValueError, TypeError, AttributeError, RuntimeError)


def hardware(*trainers: Mapping[str, Any]) -> dict[str, Any]:
    """The ranks serve every stage, so what one stage says about them holds for all."""
    chosen: dict[str, Any] = {}
    for name, value in (item for trainer in trainers for item in trainer.items() if item[0] in HARDWARE):
        if chosen.setdefault(name, value) != value:
            raise UserError(f"Every stage of a command runs on the same ranks. Give trainer.{name} one value.")
    devices, nodes = (int(os.environ.get(name, 1)) for name in ("LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE"))  # torchrun's
    if torch.distributed.is_initialized() and "LOCAL_WORLD_SIZE" not in os.environ:  # a user's Trainer started ranks
        nodes = int(os.environ.get("SLURM_NNODES", 1))
        devices = torch.distributed.get_world_size() // nodes
    accelerator = "cpu" if torch.backends.mps.is_available() else "auto"  # nothing has been tested on a Mac's GPU
    return {"accelerator": accelerator, "devices": devices, "num_nodes": nodes} | chosen


def launch(trainer: Mapping[str, Any]) -> Fabric:
    """The ranks exist from here on, so that they can share the work that comes before any Trainer."""
    _quieten_lightning()
    settings = hardware(trainer)
    try:
        fabric = Fabric(**settings)
        if getattr(fabric.strategy.launcher, "is_interactive_compatible", False):
            raise UserError("A notebook cannot start several ranks. Use a script, or `build` and your own Trainer.")
        Supervisor.current.launch(fabric) if Supervisor.current else fabric.launch()
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise UserError(f"Bad trainer setting: {error}") from error
    asked = len(getattr(fabric.strategy, "parallel_devices", [None])) * settings["num_nodes"]
    if fabric.world_size != asked:
        raise UserError(f"{asked} ranks were asked for, and SLURM started {fabric.world_size}. Set --ntasks-per-node.")
    if fabric.device.type == "mps":
        notice("This runs on Apple's GPU (MPS), where captionrl has not been tested. The default is the CPU.")
    return fabric


def rank_shard(fabric: Fabric) -> RankShard:
    return RankShard(fabric.global_rank, fabric.world_size)


def lightning_parts(kind: str, entries: Mapping[str, PartSettings | None], folder: Path | None = None) -> list[Any]:
    """The callbacks or the loggers that a recipe names. A logger writes into the stage's `folder` by default."""
    parts, base = [], {"callback": pl.Callback, "logger": pl.loggers.Logger}[kind]
    for name, use, settings in named_parts(entries):
        found, options = find_part(kind, use, LIGHTNING_PARTS[kind]), dict(settings.options)
        if isinstance(found, type) and "save_dir" in inspect.signature(found).parameters:
            options.setdefault("save_dir", str(folder))
        part = make_part(kind, use, LIGHTNING_PARTS[kind], options)
        if not isinstance(part, base):
            raise UserError(f"{kind}s.{name} must be a subclass of Lightning's {base.__name__}.")
        parts.append(part if isinstance(found, type) else copy.deepcopy(part))  # no stage starts with another's state
    return parts


def make_trainer(
    settings: Mapping[str, Any], callbacks: Sequence[pl.Callback] = (), loggers: Sequence[Any] = (), **fixed: Any
) -> pl.Trainer:
    _quieten_lightning()
    options: dict[str, Any] = TRAINER_DEFAULTS | dict(settings) | hardware(settings)
    options["enable_progress_bar"] = False  # Lightning's goes to standard output, and floods a log file
    if options.get("precision") == AUTO:  # a stage has chosen by now, and anything else runs in full precision
        del options["precision"]
    if options.get("strategy", "auto") not in STRATEGIES:
        raise unknown("trainer.strategy", str(options["strategy"]), STRATEGIES)
    if options["devices"] == options["num_nodes"] == 1:
        options.pop("strategy", None)
    elif options.get("strategy") == "fsdp":
        options["strategy"] = ShardedStrategy()
    if not isinstance(options["logger"], bool):
        raise UserError("trainer.logger is true or false. Name a logger with loggers.NAME.use.")
    options["logger"] = list(loggers) or options["logger"]
    options["enable_checkpointing"] |= any(isinstance(callback, pl.callbacks.Checkpoint) for callback in callbacks)
    for name, least in WHOLE_NUMBERS.items():
        count = options.get(name, least)
        if not (isinstance(count, int) and count >= least) and not (count is None and name in MAY_BE_NULL):
            raise UserError(f"trainer.{name} must be a whole number from {least} up, not {count!r}.")
    if options.get("overfit_batches"):
        raise UserError("trainer.overfit_batches does not work with these loaders. Use trainer.limit_train_batches.")
    if isinstance(options.get("val_check_interval"), int):
        options.setdefault("check_val_every_n_epoch", None)  # batches count across epochs, however short those are
    try:
        trainer = pl.Trainer(**options, **fixed, callbacks=list(callbacks), plugins=[WholeCheckpoints()])
    except LIGHTNING_REFUSALS as error:
        raise UserError(f"Bad trainer setting: {error}") from error
    if trainer.precision not in PRECISIONS:
        raise UserError(f"trainer.precision is one of {', '.join((AUTO, *PRECISIONS))}, not {trainer.precision}.")
    if isinstance(options.get("val_check_interval"), str | dict) and trainer.num_devices * trainer.num_nodes > 1:
        raise UserError("Ranks' clocks differ, so on several give trainer.val_check_interval in batches.")
    # Lightning's SIGTERM handler starts a collective in the middle of another, saves nothing and exits with 0.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    return trainer


@contextmanager
def leaving_the_process_alone() -> Iterator[None]:
    """For calls from Python: afterwards signal handlers, warning filters and log levels are as they were."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    levels = {library: logging.getLogger(library).level for library in LIGHTNING_LOGS}
    try:
        with warnings.catch_warnings():
            yield
    except SystemExit as ending:
        if isinstance(ending.__context__, KeyboardInterrupt):  # Lightning answers Ctrl-C with exit(1)
            raise ending.__context__ from None
        if isinstance(ending, Terminated):
            raise InterruptedError("Stopped by SIGTERM. The same call continues from here.") from None
        raise
    finally:
        for library, level in levels.items():
            logging.getLogger(library).setLevel(level)
        for number, handler in handlers.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)


def _quieten_lightning() -> None:
    """Its tips and its own deprecations are nothing that a user of a recipe can act on."""
    for library in LIGHTNING_LOGS:
        logging.getLogger(library).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", module="pytorch_lightning.utilities._pytree")
    warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")  # our sampler skips ahead
