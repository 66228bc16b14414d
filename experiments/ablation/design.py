"""From a study to its tasks: each stage once, however many rows need it."""

import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from captionrl.errors import UserError
from captionrl.files import value_digest
from experiments.ablation.steps import count_steps, set_steps
from experiments.ablation.study import ROW_SETTINGS, SETTINGS, Row, Study
from experiments.folders import StageFolder, stage_key
from experiments.keys import keys_of, type_of, unknown_key
from experiments.launch import make_trainer
from experiments.plan import SHARED_KEYS, Stage, StudyKeys, plan, size_of
from experiments.recipe import NAMES
from experiments.runner import DataSets, keys_of_inputs
from experiments.schema import MODULES, CaptionerConfig

ONE_SEED = "With one seed, an interval covers only the choice of images. Another seed may give another answer."


def unequal_steps(row: str, steps: int, control: str, controls_steps: int) -> str:
    return (
        f"{row} has {steps:,} steps and its control {control} has {controls_steps:,}, "
        "so part of their difference may come from training longer."
    )


@dataclass(eq=False)
class Task:
    """One stage with one seed."""

    stage: Stage
    key: str
    inputs: list["Task"]
    steps: int
    data: str  # its fingerprint
    split: str | None = None  # a row's last stage also captions this split

    @property
    def label(self) -> str:
        return f"{self.stage.name}, seed {self.stage.config.seed}"

    @property
    def folder(self) -> StageFolder:
        return StageFolder.find(Path(self.stage.config.runs_dir).expanduser(), self.stage.name, self.key)

    def is_trained(self) -> bool:
        return self.folder.result() is not None

    def is_done(self) -> bool:
        return self.is_trained() and (self.split is None or self.folder.has_captions(self.split))


class Design:
    """Checks every row and key, so that no mistake waits for hours of training."""

    def __init__(self, study: Study) -> None:
        self.study, self.data_sets = study, DataSets()
        used = set[str]()
        planned = {name: _plan_row(row, study, used) for name, row in study.rows.items()}
        _refuse_unused_keys(study, used, [stage for stages in planned.values() for stage in stages])
        matched = {name: other for name in study.chosen if (other := study.rows[name].steps_of)}
        _check_trainers([stage for name in (*study.chosen, *matched.values()) for stage in planned[name]])
        for name, other in matched.items():
            self._match_steps(name, planned[name][-1], other, planned[other][-1])
        self._last = {name: planned[name][-1] for name in study.chosen}
        self._check_rows_compare()
        self.steps = {name: self._total_steps(stage) for name, stage in self._last.items()}

        self.tasks: dict[str, Task] = {}  # by key, each after its inputs
        self.runs: dict[str, dict[int, Task]] = {name: {} for name in study.chosen}  # each row's last, by seed
        for seed in study.seeds:
            for name, stage in self._last.items():
                self.runs[name][seed] = self._add(stage, seed)
                self.runs[name][seed].split = study.split

    @property
    def runs_dir(self) -> Path:
        return Path(next(iter(self._last.values())).config.runs_dir).expanduser()

    @property
    def folder(self) -> Path:
        """Named by its rows and their stages, so that a study with other settings overwrites nothing."""
        keys = {name: [task.key for task in tasks.values()] for name, tasks in self.runs.items()}
        return self.runs_dir / "studies" / f"{self.study.name}-{value_digest([keys, self.study.split])[:8]}"

    def controls(self, name: str) -> list[str]:
        return [control for control in self.study.rows[name].controls if control in self.runs]

    def cautions(self) -> Iterator[str]:
        seed = self.study.seeds[0]
        for name in self.runs:
            for control in self.controls(name):
                if self.steps[name] != self.steps[control]:
                    yield unequal_steps(name, self.steps[name], control, self.steps[control])
                if self.runs[name][seed] is self.runs[control][seed]:
                    yield f"With these keys, {name} and its control {control} are the same model."
        if len(self.study.seeds) == 1:
            yield ONE_SEED

    def _add(self, stage: Stage, seed: int) -> Task:
        needed = {role: self._add(source, seed) for role, source in stage.inputs.items() if isinstance(source, Stage)}
        inputs = stage.inputs | {role: task.stage for role, task in needed.items()}
        seeded, data = Stage(stage.name, replace(stage.config, seed=seed), inputs), self.data_sets.of(stage)
        keys = {task.stage: task.key for task in needed.values()}
        key = stage_key(seeded.config, data.fingerprint, keys_of_inputs(seeded, keys.__getitem__))
        if key not in self.tasks:
            self.tasks[key] = Task(seeded, key, [*needed.values()], count_steps(stage.config, data), data.fingerprint)
        return self.tasks[key]

    def _total_steps(self, last: Stage) -> int:
        return sum(count_steps(stage.config, self.data_sets.of(stage)) for stage in last.lineage())

    def _match_steps(self, name: str, last: Stage, other: str, others_last: Stage) -> None:
        wanted, before = self._total_steps(others_last), self._total_steps(last)
        before -= count_steps(last.config, self.data_sets.of(last))
        if wanted <= before:
            raise UserError(
                f"'{name}' cannot take the {wanted:,} steps of '{other}': its earlier stages take {before:,}."
            )
        set_steps(last.config, self.data_sets.of(last), wanted - before)

    def _check_rows_compare(self) -> None:
        def scored_on(stage: Stage) -> list[object]:
            images = self.data_sets.of(stage).images
            return [(image.id, image.captions) for image in images if image.split == self.study.split]

        (first, first_stage), *others = self._last.items()
        expected = scored_on(first_stage)
        for name, stage in others:
            if stage.config.runs_dir != first_stage.config.runs_dir:
                raise UserError(f"The rows '{first}' and '{name}' differ in runs_dir. A study has only one.")
            if scored_on(stage) != expected:
                raise UserError(f"'{first}' and '{name}' have other {self.study.split} images, so they do not compare.")


def _plan_row(row: Row, study: Study, used: set[str]) -> list[Stage]:
    """A row's keys are for its last stage. Those that it lacks, and the data's, go to the stages that have them."""
    try:
        schema = row.recipe.schema()
        if not issubclass(schema, CaptionerConfig):
            raise UserError(f"{row.recipe.name} trains no captioner.")
        last = {key: value for key, value in row.keys.items() if type_of(schema, key) and key not in SHARED_KEYS}
        if row.keys.get("start_from"):  # the decoder is made by an earlier stage
            last = {key: value for key, value in last.items() if key.partition(".")[0] != "decoder"}
        others = {key: value for key, value in row.keys.items() if key not in last}
        for key in others:
            if "." not in key and not any(type_of(each, key) for each in MODULES.values()):
                raise unknown_key(key, [*ROW_SETTINGS, *keys_of(schema, key)])
        variant = (re.sub("[^A-Za-z0-9]+", "-", row.name)[:40].strip("-") or "row") if last else ""
        keys = StudyKeys(last, study.layers, used)
        stages = plan(replace(row.recipe, variant=variant), others, keys)
        if (size := stages[-1].config.size) != size_of(keys.merged() | others):
            raise UserError(f"its recipe sets size={size}, and the study's other keys do not. Give the study a size.")
        return stages
    except UserError as error:
        raise UserError(f"In the row '{row.name}': {error}") from error


def _refuse_unused_keys(study: Study, used: set[str], stages: Sequence[Stage]) -> None:
    for key in (key for layer in study.layers for key in layer if key not in used):
        name, _, rest = key.partition(".")
        prefix, asked = (f"{name}.", rest) if name in NAMES else ("", key)
        schemas = {type(stage.config) for stage in stages}
        if any(type_of(schema, asked) for schema in schemas):
            raise UserError(f"No row has the stage, part or reward that '{key}' sets. Only a row's own key adds one.")
        if rest and any(type_of(schema, rest) for schema in schemas):
            names = ", ".join(sorted({stage.name for stage in stages} & set(NAMES)))
            raise UserError(f"'{key}' must start with the name of a recipe that the rows use: {names}.")
        known = sorted({prefix + known for schema in schemas for known in keys_of(schema, asked)})
        raise unknown_key(key, [*SETTINGS, "rows", "jobs", *known])


def _check_trainers(stages: Sequence[Stage]) -> None:
    for trainer in {value_digest(stage.config.trainer): stage.config.trainer for stage in stages}.values():
        if trainer.get("devices", 1) != 1 or trainer.get("num_nodes", 1) != 1:
            raise UserError(
                "A study gives each stage one device, so it takes no trainer.devices or trainer.num_nodes. "
                "jobs=N trains N stages at once, and CUDA_VISIBLE_DEVICES picks the GPUs."
            )
        with warnings.catch_warnings(action="ignore"):  # they would be about the CPU, which stands in for the device
            make_trainer(trainer | {"accelerator": "cpu"})
