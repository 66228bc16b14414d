"""Training, scoring and studies from a script or a notebook.

Keys are those of the command line, as a mapping. A key that takes `file.py:name` also takes the function or class
itself. Problems raise `captionrl.errors.UserError`.
"""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import yaml

from captionrl.errors import UserError
from datamodules.datamodule import CaptionDataModule
from experiments.config.keys import plain_value, python_keys
from experiments.config.plan import plan
from experiments.runs.finding import find_run
from experiments.training.folders import kept_start
from experiments.training.launch import leaving_the_process_alone
from experiments.training.runner import Outcome, Runner
from experiments.training.runner import train as train_stages
from lightning_modules.base import StageModule
lazy from experiments.ablation.command import prepare_study
lazy from experiments.ablation.running import run_study
lazy from experiments.evaluation import split_scores
lazy from experiments.exporting.command import export_run
lazy from experiments.report.exports import as_json_value

type Keys = Mapping[str, Any] | None


@dataclass(frozen=True)
class Run:
    """A finished stage. It is accepted wherever a stage's folder is."""

    name: str
    dir: Path
    reused: bool
    val: dict[str, float]  # the kept model's validation scores
    val_rewards: dict[str, float]  # and its validation rewards, if the stage measures them
    kept_start: bool  # training did not beat the starting model
    earlier: tuple[Run, ...] = ()  # the stages that it needed, in running order

    def __fspath__(self) -> str:
        return str(self.dir)


def train(recipe: str | PathLike[str], keys: Keys = None) -> Run:
    """Trains the stages that are missing, reuses the others, and returns the last."""
    with leaving_the_process_alone():
        *earlier, last = train_stages(fspath(recipe), python_keys(keys or {}))
    return _run(last, tuple(map(_run, earlier)))


def _run(outcome: Outcome, earlier: tuple[Run, ...] = ()) -> Run:
    name, folder, result = outcome.stage.name, outcome.folder.path.absolute(), outcome.result
    return Run(name, folder, outcome.reused, result["val"], result.get("val_rewards", {}), kept_start(result), earlier)


def build(recipe: str | PathLike[str], keys: Keys = None) -> tuple[StageModule, CaptionDataModule]:
    """The last stage's module and data, for a Trainer of your own. Earlier stages are trained or reused."""
    with leaving_the_process_alone():
        runner = Runner(plan(fspath(recipe), python_keys(keys or {})))
        runner.run(leave_last=True)
        return runner.builder(runner.stages[-1]).build()


def evaluate(run: str | PathLike[str], keys: Keys = None) -> dict[str, float]:
    """The scores of a stage's folder or a checkpoint, as `captionrl evaluate --json` prints them."""
    with leaving_the_process_alone():
        return split_scores.evaluate(find_run(Path(run)), python_keys(keys or {}))


def export(run: str | PathLike[str], folder: str | PathLike[str], keys: Keys = None) -> Path:
    """Writes the model into a new folder, as `captionrl export` does."""
    return export_run(find_run(Path(run)), Path(folder), python_keys(keys or {}))


def ablate(study: str | PathLike[str] | Mapping[str, Any], keys: Keys = None) -> dict[str, Any]:
    """Runs a study: a built-in name, a file, or a mapping with a file's contents.

    Returns what `captionrl ablate --json` prints, and the study's folder as "dir".
    """
    with leaving_the_process_alone(), tempfile.TemporaryDirectory() as scratch:
        if isinstance(study, Mapping):
            plain, study = plain_value("", study), Path(scratch, "study.yaml")
            study.write_text(yaml.safe_dump(plain, sort_keys=False), "utf-8")
        design, slots = prepare_study(fspath(study), python_keys(keys or {}))
        design.study.command = None  # its study and its functions may exist only in this process
        finished = run_study(design, slots)
    if finished is None:
        raise UserError("Other tasks of this SLURM array are still training the study. The last one has its result.")
    finished.require_no_failure()
    return as_json_value(finished.results) | {"dir": str(finished.folder.absolute())}
