"""What the processes of a study do."""

from collections.abc import Sequence

from captionrl.errors import UserError
from experiments.ablation.design import Task
from experiments.build import levels_needed
from experiments.evaluation import evaluate
from experiments.launch import hardware
from experiments.plan import Stage
from experiments.runner import Runner
from experiments.schema import RlConfig, XeConfig


def extract_features(stages: Sequence[Stage]) -> None:
    """For all stages on one data set, so that the backbone runs once."""
    Runner(list({tuple(levels_needed(stage)): stage for stage in stages}.values())).prepare()


def train_and_caption(task: Task) -> None:
    outcome = Runner(_with_inputs(task.stage)).run()[-1]
    if outcome.key != task.key:
        raise UserError("Its data or a Python file of yours changed while the study ran.")
    if not task.is_done():
        config, folder = task.stage.config, outcome.folder
        assert task.split is not None
        keys = {name: getattr(config, name) for name in ("data", "features", "cache_dir", "encoder_weights", "workers")}
        keys |= {f"trainer.{name}": value for name, value in hardware(config.trainer).items()}
        keys |= {"decoder": decoder_of(task.stage), "split": task.split, "output": str(folder.captions(task.split))}
        evaluate(folder.path, keys)


def decoder_of(stage: Stage) -> str | None:
    """A decoder of the user's own loads only where their settings name it."""
    first = stage.lineage()[0].config
    assert isinstance(first, XeConfig | RlConfig)
    if isinstance(first, RlConfig):
        return first.start_decoder
    return first.decoder.use if ":" in first.decoder.use else None


def _with_inputs(stage: Stage) -> list[Stage]:
    earlier = (each for source in stage.inputs.values() if isinstance(source, Stage) for each in _with_inputs(source))
    return [*dict.fromkeys(earlier), stage]
