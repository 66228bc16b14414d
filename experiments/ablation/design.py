"""From a study to its tasks: each stage once, however many rows need it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from captionrl.errors import UserError
from captionrl.runtime.files import file_digest, value_digest
from experiments.ablation.cautions import ONE_SEED, Training, cautions
from experiments.ablation.rows import check_trainers, plan_rows
from experiments.ablation.steps import count_steps, set_steps
from experiments.ablation.study import Study
from experiments.config.plan import START_FROM, Stage
from experiments.training.folders import StageFolder
from experiments.training.runner import DataSets, current_key, keys_of_inputs
from experiments.training.stage_files import StageFiles


@dataclass(eq=False)
class Task:
    """One stage with one seed."""

    stage: Stage
    key: str
    inputs: list[Task]
    steps: int
    data: str  # its fingerprint
    split: str | None = None  # a row's last stage also captions this split

    @property
    def label(self) -> str:
        return f"{self.stage.name}, seed {self.stage.config.seed}"

    @property
    def folder(self) -> StageFolder:
        return StageFolder.find(Path(self.stage.config.runs_dir).expanduser(), self.stage.name, self.key)

    def with_inputs(self) -> list[Task]:
        return [*dict.fromkeys(each for source in self.inputs for each in source.with_inputs()), self]

    def is_trained(self) -> bool:
        return self.folder.result() is not None

    def is_done(self) -> bool:
        return self.is_trained() and (self.split is None or self.folder.has_captions(self.split))


class Design:
    """Checks every row and key, so that no mistake waits for hours of training."""

    def __init__(self, study: Study) -> None:
        self.study, self.data_sets = study, DataSets()
        planned = plan_rows(study)
        matched = {name: other for name in study.chosen if (other := study.rows[name].steps_of)}
        check_trainers([stage for name in (*study.chosen, *matched.values()) for stage in planned[name]])
        for name, other in matched.items():
            self._match_steps(name, planned[name][-1], other, planned[other][-1])
        self._last = {name: planned[name][-1] for name in study.chosen}
        self._check_rows_compare()
        self.steps = {name: self._total_steps(stage) for name, stage in self._last.items()}

        self.tasks: dict[str, Task] = {}  # by key, each after its inputs
        self.runs: dict[str, dict[int, Task]] = {name: {} for name in study.chosen}  # each row's last, by seed
        for seed in study.seeds:
            self.add_seed(seed)
        self.folder = self._folder()

    def add_seed(self, seed: int) -> None:
        for name, stage in self._last.items():
            self.runs[name][seed] = self._add(stage, seed)
            self.runs[name][seed].split = self.study.split
            self.runs[name][seed].stage.row = f"{self.study.name}: {name}"

    @property
    def seeds(self) -> list[int]:
        return list(next(iter(self.runs.values())))

    @property
    def runs_dir(self) -> Path:
        return Path(next(iter(self._last.values())).config.runs_dir).expanduser()

    def _folder(self) -> Path:
        """Named by its rows and their stages, so that a study with other settings overwrites nothing."""
        study = self.study
        keys = {name: [task.key for task in tasks.values()] for name, tasks in self.runs.items()}
        added = [study.precision.resolution] if study.precision.resolution else []  # seeds that it adds do not count
        return self.runs_dir / "studies" / f"{study.name}-{value_digest([keys, study.split, *added])[:8]}"

    def controls(self, name: str) -> list[str]:
        return [control for control in self.study.rows[name].controls if control in self.runs]

    def cautions(self) -> Iterator[str]:
        yield from cautions([self._training(name) for name in self.runs])
        if len(self.seeds) == 1 and not self.study.precision.resolution:
            yield ONE_SEED

    def _training(self, name: str) -> Training:
        keys = {task.key for task in self.runs[name].values()}
        return Training(name, self.controls(name), self.steps[name], keys, _named_starts(self._last[name]))

    def _add(self, stage: Stage, seed: int) -> Task:
        needed = {role: self._add(source, seed) for role, source in stage.inputs.items() if isinstance(source, Stage)}
        inputs = stage.inputs | {role: task.stage for role, task in needed.items()}
        seeded, data = replace(stage, config=replace(stage.config, seed=seed), inputs=inputs), self.data_sets.of(stage)
        keys = {task.stage: task.key for task in needed.values()}
        key = current_key(seeded, data, keys_of_inputs(seeded, keys.__getitem__))
        if key not in self.tasks:
            self.tasks[key] = Task(seeded, key, [*needed.values()], count_steps(stage.config, data), data.fingerprint)
        first, second = (StageFiles(each, data).folders.values() for each in (self.tasks[key].stage, seeded))
        if others := set(first) ^ set(second):
            raise UserError(
                f"Two rows use copies of one Python file, in {' and '.join(sorted(map(str, others)))}. Before they "
                "run, it is unknown whether they read the same files. Use one copy, or make the copies' text differ."
            )
        return self.tasks[key]

    def _total_steps(self, last: Stage) -> int:
        return sum(count_steps(stage.config, self.data_sets.of(stage)) for stage in last.lineage())

    def _match_steps(self, name: str, last: Stage, other: str, others_last: Stage) -> None:
        if _named_starts(last) != _named_starts(others_last):
            raise UserError(
                f"'{name}' cannot take the steps of '{other}': they do not start from the same checkpoint, and a "
                "checkpoint's steps are unknown. Give both the same start_from."
            )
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
                raise UserError(f"'{first}' and '{name}' have different {self.study.split} images.")


def _named_starts(stage: Stage) -> set[str]:
    start = stage.lineage()[0].inputs.get(START_FROM)
    return {file_digest(start)} if isinstance(start, Path) else set()
