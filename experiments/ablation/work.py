"""What the processes of a study do."""

from collections.abc import Sequence
from typing import Any

from captionrl.errors import UserError
from captionrl.runtime.plugins.parts import is_users
from experiments.ablation.design import Task
from experiments.config.plan import Stage
from experiments.config.schema import RlConfig, XeConfig
from experiments.evaluation.split_scores import evaluate
from experiments.training.builder import levels_needed
from experiments.training.launch import hardware
from experiments.training.runner import Runner


def extract_features(stages: Sequence[Stage]) -> None:
    """For all stages on one data set, so that the backbone runs once."""
    Runner(list({tuple(levels_needed(stage)): stage for stage in stages}.values())).prepare()


def train_and_caption(task: Task) -> None:
    tasks = task.with_inputs()
    runner = Runner([each.stage for each in tasks])
    runner.check(task.stage)
    for each in tasks:
        if runner.key(each.stage) != each.key:
            raise UserError("Its data or a Python file of yours changed while the study ran.")
        runner.run_stage(each.stage)
    if task.split and not task.is_done():
        config, folder = task.stage.config, task.folder
        keys = {f"trainer.{name}": value for name, value in hardware(config.trainer).items()} | data_paths_of(
            task.stage
        )
        keys |= {"workers": config.workers, "split": task.split, "output": str(folder.captions(task.split))}
        evaluate(folder.path, keys)


def data_paths_of(stage: Stage) -> dict[str, Any]:
    """Where the study's settings say that things are. A reused stage may have been trained with them elsewhere."""
    first = stage.lineage()[0].config
    assert isinstance(first, XeConfig | RlConfig)
    decoder = first.start_decoder if isinstance(first, RlConfig) else first.decoder.use
    places = {name: getattr(stage.config, name) for name in ("data", "features", "cache_dir", "encoder_weights")}
    return places | {"decoder": decoder if decoder and is_users(decoder) else None}
