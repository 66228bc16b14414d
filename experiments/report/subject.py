"""What a report is about: rows of finished stages, from a study or from folders."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from captionrl.errors import UserError
from captionrl.runtime.progress import notice
from experiments.ablation.record import RECORD_FILE, StudyRecord
from experiments.ablation.sweeps import SweepPoint
from experiments.report.measures import Measures
from experiments.report.trained import DataPaths, Trained
from experiments.training.folders import StageFolder


@dataclass
class Entry:
    name: str
    runs: dict[int, Trained]  # by seed
    controls: list[str] = field(default_factory=list)
    published: float | None = None
    missing: dict[int, str] = field(default_factory=dict)  # why each other seed has no result
    sweep: SweepPoint | None = None


@dataclass
class ReportInput:
    title: str
    source: str | None
    split: str
    entries: list[Entry]
    resolution: float | None = None  # up to which seeds were added
    command: str | None = None
    measures: Measures = field(default_factory=Measures)


def subject_of_study(record: StudyRecord, runs_dir: Path, places: DataPaths | Mapping[str, DataPaths]) -> ReportInput:
    """`places` is one value for all stages, or a mapping from each stage's key."""
    entries = []
    for row in record.rows:
        entry = Entry(row.name, {}, row.controls, row.published, sweep=row.sweep)
        for run in row.runs:
            folder = StageFolder.find(runs_dir, "", run.key)
            if folder.result() and (not run.failure or folder.has_captions(record.split)):
                entry.runs[run.seed] = Trained(folder, places if isinstance(places, DataPaths) else places[run.key])
            else:
                entry.missing[run.seed] = f"failed: {run.failure}" if run.failure else "has not finished."
        entries.append(entry)
    return ReportInput(record.title, record.source, record.split, entries, record.resolution, record.command)


def subject_of_folders(paths: Sequence[Path], split: str, places: DataPaths) -> ReportInput:
    """Folders that differ only in their seeds make one row. The first row is the control of the others."""
    groups: list[tuple[str, dict[int, Trained]]] = []
    for stage in (Trained(folder, places) for folder in _captioners(paths)):
        runs = next((runs for other, runs in groups if other == stage.method and stage.seed not in runs), None)
        if runs is None:
            groups.append((stage.method, runs := {}))
        runs[stage.seed] = stage
    if not groups:
        raise UserError("None of these is a finished stage that trains a captioner.")
    firsts = [next(iter(runs.values())) for _, runs in groups]
    uses, entries = Counter(stage.name for stage in firsts), list[Entry]()
    for number, (first, (_, runs)) in enumerate(zip(firsts, groups, strict=True), 1):
        name = first.name if uses[first.name] == 1 else first.folder.path.absolute().name
        name += f" ({number})" * any(entry.name == name for entry in entries)
        entries.append(Entry(name, dict(sorted(runs.items())), [entry.name for entry in entries[:1]]))
    title = entries[0].name if len(entries) == 1 else f"Compared with {entries[0].name}"
    return ReportInput(title, None, split, entries)


def _captioners(paths: Sequence[Path]) -> Iterator[StageFolder]:
    """The finished captioner stages. Other folders, which a pattern such as runs/* also matches, are skipped."""
    found = {
        stage_path.resolve(): stage_path.resolve() if stage_path.is_symlink() else stage_path  # a link is a run's name
        for given in paths
        for stage_path in _stage_folders(given, alone=len(paths) == 1)
    }
    for path in found.values():
        folder = StageFolder(path)
        if not folder.result():
            notice(f"Left out {path}, which has not finished.")
        elif "beam_size" not in folder.config():
            notice(f"Left out {path}, which trains no captioner.")
        else:
            yield folder


def _stage_folders(path: Path, alone: bool) -> list[Path]:
    if not path.exists():
        raise UserError(f"There is no {path}. Give a study's name, file or folder, or the folders of stages.")
    if (path / RECORD_FILE).exists():
        raise UserError(f"{path} is a study. A report takes one study, or any number of stages.")
    if (path / "run.json").exists():
        return [path]
    stages = sorted(record.parent for record in path.glob("*/run.json"))
    studies = sorted(str(record.parent) for record in path.glob(f"*/{RECORD_FILE}"))
    if not stages and (alone or not studies):
        advice = f"Give one study's folder: {', '.join(studies[:6])}" if studies else "Give the folder that holds one."
        raise UserError(f"{path} is not a study or a stage. {advice}")
    return stages
