"""Runs the stages that a recipe lacks, and reuses those that are finished."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from filelock import Timeout

from captionrl.runtime.files import file_digest, value_digest, write_json
from captionrl.runtime.in_use import InUse
from captionrl.runtime.progress import notice
from datamodules.datamodule import CaptionDataModule
from datamodules.prepared import DataSettings, PreparedData
from datamodules.records import SPLITS
from experiments.config.plan import Stage, plan
from experiments.config.schema import CaptionerConfig, RlConfig
from experiments.runs.finding import record_latest
from experiments.training.builder import Builder, levels_needed
from experiments.training.fitting import fit
from experiments.training.folders import StageFolder, kept_start, stage_lock
from experiments.training.launch import hardware, launch, lightning_parts, make_trainer, rank_shard
from experiments.training.stage_files import StageFiles, contents_read
from experiments.training.stage_keys import stage_key
from rewards.registry import check_reward


@dataclass
class Outcome:
    stage: Stage
    key: str  # a digest of all that decides the stage's result, which names its folder
    method: str  # the same digest with every seed at 0, by which a report groups runs
    folder: StageFolder
    reused: bool
    result: dict[str, Any]  # the best epoch's "step", "val" and "examples", and the stage's "seconds"


def train(recipe: str, overrides: Mapping[str, Any]) -> list[Outcome]:
    outcomes = Runner(plan(recipe, overrides)).run()
    for outcome in outcomes:
        record_latest(outcome.stage.name, outcome.folder.path)
    return outcomes


class DataSets:
    """Reads each data set once, for all the stages that use it."""

    def __init__(self, say: Callable[[str], None] = notice) -> None:
        self.say = say
        self._read: dict[str, PreparedData] = {}
        self._said: set[str] = set()

    def of(self, stage: Stage) -> PreparedData:
        return self.read(stage.config)

    def read(self, config: DataSettings) -> PreparedData:
        settings = {field.name: getattr(config, field.name) for field in fields(DataSettings)}
        if (key := value_digest(settings)) not in self._read:
            self._read[key] = PreparedData(DataSettings(**settings))
            for line in self._read[key].notices:
                if line not in self._said:
                    self._said.add(line)
                    self.say(line)
        return self._read[key]


def keys_of_inputs(stage: Stage, key_of: Callable[[Stage], str]) -> dict[str, str]:
    return {
        role: file_digest(source) if isinstance(source, Path) else key_of(source)
        for role, source in stage.inputs.items()
    }


def current_key(stage: Stage, data: PreparedData, input_keys: Mapping[str, str]) -> str:
    """The key of the folder that the stage has, or will have, with the files as they are now."""
    return StageFiles(stage, data).current_key(stage_key(stage, data.fingerprint, input_keys))


class Runner:
    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = stages
        self.hardware = hardware(*(stage.config.trainer for stage in stages))
        for stage in stages:
            # Made and dropped, so that a bad setting of the last stage shows before the first one trains.
            make_trainer(stage.config.trainer | self.hardware, lightning_parts("callback", stage.config.callbacks))
        self.fabric = launch(self.hardware)
        self.levels = [level for stage in stages for level in levels_needed(stage)]
        self.outcomes: dict[Stage, Outcome] = {}
        self._keys_at_seed_0: dict[Stage, str] = {}
        self.data_for = DataSets(self.say).of
        self._marks = [
            InUse(source) for stage in stages for source in stage.inputs.values() if isinstance(source, Path)
        ]

    def run(self, leave_last: bool = False) -> list[Outcome]:
        for stage in self.stages:
            self.check(stage)
        if self.stages[-1].config.size == "paper" and self.fabric.device.type == "cpu":
            self.say("size=paper is meant for a GPU, and this run is on a CPU. size=small suits one.")
        return [self.run_stage(stage) for stage in (self.stages[:-1] if leave_last else self.stages)]

    def check(self, stage: Stage) -> None:
        """A model or a reward that does not fit the data shows before any stage trains."""
        named = {role: source for role, source in stage.inputs.items() if isinstance(source, Path)}
        for role in named:
            Builder(stage, self.data_for(stage), named, self.fabric).input(role)
        terms = stage.config.reward_terms() if isinstance(stage.config, RlConfig) else []
        terms += stage.config.measured_rewards() if isinstance(stage.config, CaptionerConfig) else []
        for _, use, _ in terms:
            check_reward(use, self.data_for(stage).files)

    def run_stage(self, stage: Stage) -> Outcome:
        """Its inputs have run before it."""
        runs_dir, key = Path(stage.config.runs_dir).expanduser(), self.key(stage)
        folder, result = self._look_up(runs_dir, stage, key)
        reused = True
        while not result:  # a finished stage needs no lock, so runs_dir may be read-only
            with self._locked(runs_dir, stage, key):
                # While this run waited, a file may have been edited, or the lock's holder may have read another one.
                locked, key = key, self.key(stage)
                folder, result = self._look_up(runs_dir, stage, key)
                if not result and key == locked:
                    result, reused = self._train(stage, key, folder), False
        if reused:
            self.say(f"{stage.name}: reusing {folder.path}")
            folder.drop_resume()
        if kept_start(result):
            self.say(
                f"{stage.name} kept its starting model, which training did not beat in validation. "
                "Try a lower optimiser.lr, or more images."
            )
        self._marks.append(InUse(folder.model))
        self.outcomes[stage] = Outcome(stage, key, self._method(stage, folder), folder, reused, result)
        return self.outcomes[stage]

    def _train(self, stage: Stage, key: str, folder: StageFolder) -> dict[str, Any]:
        self.say(f"{stage.name}: training in {folder.path}")
        method = self._key_at_seed_0(stage)
        origin = {"recipe": self.stages[-1].name, "key": key, "method": method, "inputs": self._input_keys(stage)}
        inputs = [self.outcomes[source].folder for source in stage.inputs.values() if isinstance(source, Stage)]
        try:
            with StageFiles(stage, self.data_for(stage)).recording(folder, inputs, self.fabric.global_rank):
                return fit(self.builder(stage), folder, self.hardware, origin)
        finally:
            # Only now is it known which files the stage reads.
            run_file = folder.path / "run.json"
            if self.fabric.is_global_zero and contents_read(folder) and run_file.exists():
                write_json(run_file, json.loads(run_file.read_bytes()) | {"method": self._method(stage, folder)})

    def key(self, stage: Stage) -> str:
        """As rank 0 finds it. Every rank calls this."""
        return self.fabric.broadcast(current_key(stage, self.data_for(stage), self._input_keys(stage)))

    def _key_at_seed_0(self, stage: Stage) -> str:
        """The first key that it would have if every stage's seed were 0."""
        if stage not in self._keys_at_seed_0:  # kept, since the user may edit a file while the stage trains
            seeded = replace(stage, config=replace(stage.config, seed=0))
            inputs = keys_of_inputs(stage, self._key_at_seed_0)
            self._keys_at_seed_0[stage] = stage_key(seeded, self.data_for(stage).fingerprint, inputs)
        return self._keys_at_seed_0[stage]

    def _method(self, stage: Stage, folder: StageFolder) -> str:
        """The same for runs that differ only in their seeds."""
        key, contents = self._key_at_seed_0(stage), contents_read(folder)
        return value_digest([key, contents])[:12] if contents else key

    def _input_keys(self, stage: Stage) -> dict[str, str]:
        return keys_of_inputs(stage, lambda source: self.outcomes[source].key)

    def _look_up(self, runs_dir: Path, stage: Stage, key: str) -> tuple[StageFolder, dict[str, Any] | None]:
        """As rank 0 sees it: a network file system may show the others something older."""
        folder = StageFolder.find(runs_dir, stage.name, key)
        return self.fabric.broadcast((folder, folder.result()))

    @contextmanager
    def _locked(self, runs_dir: Path, stage: Stage, key: str) -> Iterator[None]:
        lock = stage_lock(runs_dir, key)

        def acquired(seconds: float) -> bool:
            try:
                return not self.fabric.is_global_zero or bool(lock.acquire(seconds))
            except Timeout:
                return False

        try:
            if not self.fabric.broadcast(acquired(0)):
                self.say(f"{stage.name}: another run is training this stage. Waiting for it.")
                while not self.fabric.broadcast(acquired(1)):  # one long wait would time the other ranks out
                    pass
            yield
        finally:
            lock.release()

    def builder(self, stage: Stage) -> Builder:
        inputs = {
            role: source if isinstance(source, Path) else self.outcomes[source].folder.model
            for role, source in stage.inputs.items()
        }
        return Builder(stage, self.data_for(stage), inputs, self.fabric, self.levels)

    def prepare(self) -> PreparedData:
        """Download, check, tokenise and extract all that the stages will need."""
        data = self.data_for(self.stages[-1])
        CaptionDataModule(data, self.levels).extract(self.fabric.device, rank_shard(self.fabric), SPLITS)
        return data

    def say(self, line: str) -> None:
        if self.fabric.is_global_zero:
            notice(line)
