"""Runs the stages that a recipe lacks, and reuses those that are finished."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from captionrl.files import atomic_write, file_digest, value_digest
from captionrl.progress import notice
from datamodules.datamodule import CaptionDataModule
from datamodules.prepared import DataSettings, PreparedData
from datamodules.records import SPLITS
from experiments.build import Builder, levels_needed
from experiments.folders import StageFolder, stage_key
from experiments.launch import launch, make_trainer
from experiments.plan import Stage, plan
from lightning_modules.callbacks.best import BestModel
from lightning_modules.callbacks.curves import Curves
from lightning_modules.callbacks.resume import ResumeCheckpoint, StepSeeds


@dataclass
class Outcome:
    stage: Stage
    key: str
    folder: StageFolder
    reused: bool
    result: dict[str, Any]  # the best epoch's "step", "val" and "examples", and the stage's "seconds"


def train(recipe: str, overrides: Mapping[str, Any]) -> list[Outcome]:
    return Runner(plan(recipe, overrides)).run()


class Runner:
    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = stages
        for stage in stages:
            make_trainer(stage.config.trainer)  # a bad setting of the last stage shows now
        self.fabric = launch(stages[-1].config.trainer)
        self.levels = [level for stage in stages for level in levels_needed(stage)]
        self.outcomes: dict[Stage, Outcome] = {}
        self._data: dict[str, PreparedData] = {}

    def run(self) -> list[Outcome]:
        return [self.run_stage(stage) for stage in self.stages]

    def run_stage(self, stage: Stage) -> Outcome:
        """Its inputs have run before it."""
        input_keys = {
            role: file_digest(source) if isinstance(source, Path) else self.outcomes[source].key
            for role, source in stage.inputs.items()
        }
        key = stage_key(stage.config, self.data(stage).fingerprint, input_keys)
        folder = StageFolder.find(Path(stage.config.runs_dir).expanduser(), stage.name, key)
        result = self.fabric.broadcast(folder.result())
        self.say(f"{stage.name}: {'reusing' if result else 'training in'} {folder.path}")
        self.outcomes[stage] = Outcome(stage, key, folder, bool(result), result or self.fit(stage, folder))
        return self.outcomes[stage]

    def builder(self, stage: Stage) -> Builder:
        inputs = {
            role: source if isinstance(source, Path) else self.outcomes[source].folder.model
            for role, source in stage.inputs.items()
        }
        return Builder(stage, self.data(stage), inputs, self.fabric, self.levels)

    def prepare(self) -> PreparedData:
        """Download, check, tokenise and extract all that the stages will need."""
        data = self.data(self.stages[-1])
        CaptionDataModule(data, self.levels).extract(self.fabric, SPLITS)
        return data

    def fit(self, stage: Stage, folder: StageFolder) -> dict[str, Any]:
        module, datamodule = self.builder(stage).build()
        started = time.monotonic()
        if self.fabric.is_global_zero:
            with atomic_write(folder.path / "config.yaml") as file:
                file.write(OmegaConf.to_yaml(module.checkpoint.config).encode())
        best = BestModel(folder.model)
        callbacks = [
            StepSeeds(stage.config.seed),
            best,
            Curves(folder.curves, stage.name),
            ResumeCheckpoint(folder.resume),
        ]
        trainer = make_trainer(stage.config.trainer, callbacks, default_root_dir=folder.path)
        resume = folder.resume if folder.resume.exists() else None
        trainer.fit(module, datamodule=datamodule, ckpt_path=resume, weights_only=True)
        if best.validated_step != trainer.global_step:  # it stopped between validations
            trainer.validate(module, datamodule=datamodule, verbose=False)
        if not best.best:  # validation is switched off
            best.keep(trainer, module)
        result = best.best | {"seconds": round(time.monotonic() - started, 1)}
        if self.fabric.is_global_zero:
            folder.finish(result)
        self.fabric.barrier()
        return result

    def data(self, stage: Stage) -> PreparedData:
        settings = {field.name: getattr(stage.config, field.name) for field in fields(DataSettings)}
        if (key := value_digest(settings)) not in self._data:
            self._data[key] = PreparedData(DataSettings(**settings))
            for line in self._data[key].notices:
                self.say(line)
        return self._data[key]

    def say(self, line: str) -> None:
        if self.fabric.is_global_zero:
            notice(line)
