"""study.json: which stages are a study's rows. With it, a report needs neither the study's file nor its keys."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from captionrl.errors import UserError
from captionrl.formats import FORMAT_VERSIONS, check_format
from captionrl.runtime.files import file_digest, write_json
from experiments.ablation.design import Design, Task
from experiments.ablation.sweeps import SweepPoint

RECORD_FILE = "study.json"


@dataclass
class RunRecord:
    seed: int
    key: str  # of the row's last stage
    failure: str | None = None


@dataclass
class RowRecord:
    name: str
    runs: list[RunRecord]
    controls: list[str] = field(default_factory=list)
    published: float | None = None
    sweep: SweepPoint | None = None

    @classmethod
    def load(cls, runs: list[Any], sweep: Any = None, **others: Any) -> RowRecord:
        return cls(runs=[RunRecord(**run) for run in runs], sweep=sweep and SweepPoint(**sweep), **others)


@dataclass
class StudyRecord:
    title: str
    source: str | None
    split: str
    rows: list[RowRecord]
    resolution: float | None = None  # up to which seeds were added
    command: str | None = None
    stages: list[str] = field(default_factory=list)  # all that it needs: stages' keys, and named checkpoints' digests

    @classmethod
    def of(cls, design: Design, failures: Mapping[Task, str]) -> StudyRecord:
        study, rows = design.study, []
        for name, tasks in design.runs.items():
            runs = [RunRecord(seed, task.key, failures.get(task)) for seed, task in tasks.items()]
            rows.append(
                RowRecord(name, runs, design.controls(name), study.rows[name].published, study.rows[name].sweep)
            )
        resolution = study.precision.resolution
        named = {
            source
            for task in design.tasks.values()
            for source in task.stage.inputs.values()
            if isinstance(source, Path)
        }
        stages = [*design.tasks, *sorted(map(file_digest, named))]
        return cls(study.title, study.source, study.split, rows, resolution, study.command, stages)

    def save(self, folder: Path) -> None:
        write_json(folder / RECORD_FILE, {"format": FORMAT_VERSIONS["study"], **asdict(self)})

    @classmethod
    def load(cls, folder: Path) -> StudyRecord:
        path = folder / RECORD_FILE
        try:
            stored = dict(json.loads(path.read_bytes()))
            check_format("study", stored.pop("format", None), path)
            rows = [RowRecord.load(**row) for row in stored.pop("rows")]
            return cls(**stored, rows=rows)
        except (ValueError, TypeError, KeyError) as error:
            raise UserError(f"{path} is damaged. The same `captionrl ablate` writes it again.") from error
