"""Trains one stage in its folder, from the start or from where it stopped."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning_fabric.utilities.exceptions import MisconfigurationException

from captionrl.encoders import READY
from captionrl.errors import UserError
from captionrl.runtime import termination
from captionrl.runtime.precision import AUTO, FULL, fastest_precision
from captionrl.runtime.progress import notice
from captionrl.runtime.ranks import gather_objects
from experiments.config.keys import spelt
from experiments.config.plan import START_FROM, Stage
from experiments.config.stored import typed_settings
from experiments.training.builder import Builder, own_decoder
from experiments.training.folders import StageFolder
from experiments.training.launch import lightning_parts, make_trainer
from experiments.training.provenance import describe_start
from lightning_modules.callbacks.best import BestModel
from lightning_modules.callbacks.collapse import CollapseWarning
from lightning_modules.callbacks.curves import Curves
from lightning_modules.callbacks.progress import StageProgress
from lightning_modules.callbacks.resume import ResumeCheckpoint
from lightning_modules.callbacks.wandb_run import WandbRun, wandb_mode


def fit(
    builder: Builder, folder: StageFolder, hardware: Mapping[str, Any], origin: Mapping[str, Any]
) -> dict[str, Any]:
    """Every rank calls this, while rank 0 holds the stage's lock. Returns what result.json holds."""
    module, datamodule = builder.build()
    name, config, fabric, data = builder.stage.name, builder.stage.config, builder.fabric, builder.data

    pictured = [] if data.spec.name == READY else data.split("val")
    wandb_run = WandbRun(folder.path, {data.images[i].id: data.images[i].path for i in pictured})
    curves, best = Curves(folder.curves, name, [wandb_run, CollapseWarning(name, module)]), BestModel(folder.model)
    callbacks = [ResumeCheckpoint(folder.resume, config.save_minutes), best, curves, wandb_run]
    callbacks += lightning_parts("callback", config.callbacks)
    if config.trainer.get("enable_progress_bar", True):
        callbacks.append(StageProgress(name))
    loggers = lightning_parts("logger", config.loggers, folder.path)
    resume = fabric.broadcast(folder.resume if folder.resume.exists() else None)
    settings = config.trainer | dict(hardware) | {"precision": fabric.broadcast(_precision(builder, folder))}
    trainer = make_trainer(settings, callbacks, loggers, default_root_dir=folder.path)

    with termination.deferred():
        if fabric.is_global_zero:
            start = describe_start(fabric) | {"precision": trainer.precision}
            run_id = folder.begin(module.checkpoint.config, origin, start)
            if resume:
                notice(f"{name}: resuming from {resume.name}")
            if config.trainer.get("logger", True) and wandb_mode() != "disabled":
                code = {"commit": start["commit"], "versions": start["versions"], "precision": trainer.precision}
                if decoder := module.checkpoint.networks.get("decoder"):  # an RL stage's own settings lack it
                    code["decoder"] = asdict(decoder.settings)
                group = builder.stage.row or origin["recipe"]
                wandb_run.open(run_id, _run_name(builder.stage), name, group, module.checkpoint.config | code)
        try:
            if START_FROM in builder.inputs and not resume:  # training may do harm, so its start is a candidate too
                trainer.validate(module, datamodule=datamodule, verbose=False)
            trainer.fit(module, datamodule=datamodule, ckpt_path=resume, weights_only=True)
            if best.validated_step != trainer.global_step:  # it stopped between validations
                trainer.validate(module, datamodule=datamodule, verbose=False)
            if not best.best:  # validation is switched off
                best.keep(trainer, module)
            result = best.best | {"seconds": round(curves.seconds, 1), "kept_start": best.best["step"] == 0}
            wandb_run.summarise(result)
            wandb_run.close(0)
        except MisconfigurationException as error:  # such as a share of the batches that comes to none
            raise UserError(f"Bad trainer setting: {error}") from error
        except termination.Terminated:
            wandb_run.close(termination.TERMINATED)
            fabric.barrier()  # the first rank to leave ends the others
            raise
        finally:
            wandb_run.close(1)
        if fabric.is_global_zero:
            folder.finish(result)
        if any(gather_objects(termination.requested.is_set())):
            raise termination.Terminated
    return result


def _run_name(stage: Stage) -> str:
    """With the keys that the user changed, but for those that say where the data is or how fast the stage runs."""
    keys = typed_settings(stage.given | {"seed": stage.config.seed or None})
    changes = (f"{key}={Path(spelt(value)).name}" for key, value in keys.items() if key not in ("data", "size"))
    return " ".join([stage.name, *changes])


def _precision(builder: Builder, folder: StageFolder) -> Any:
    """A stage resumes in the precision that it began in, also on another machine."""
    config = builder.stage.config
    if (asked := config.trainer.get("precision", FULL)) != AUTO:
        return asked
    if folder.resume.exists() and (run := folder.origin()):
        return run["starts"][-1]["precision"]
    # A user's decoder may not be written for mixed precision, and a pretrained model chooses its own.
    return FULL if own_decoder(builder.stage) or config.model else fastest_precision(builder.fabric.device)
