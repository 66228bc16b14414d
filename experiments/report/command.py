"""`captionrl report`, from its arguments to its files."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from captionrl.errors import UserError, unknown
from captionrl.runtime.files import atomic_write
from experiments.ablation.command import prepare_study
from experiments.ablation.design import Design
from experiments.ablation.record import RECORD_FILE, StudyRecord
from experiments.ablation.row_rewards import rewards_of_rows
from experiments.ablation.study import SCORED_SPLITS, names_a_study
from experiments.ablation.work import data_paths_of
from experiments.config.keys import apply
from experiments.config.metric_keys import MetricKeys
from experiments.report.exports import as_csv, as_latex, as_markdown
from experiments.report.html import as_html
from experiments.report.measures import Measures
from experiments.report.results import Results, measure
from experiments.report.subject import ReportInput, subject_of_folders, subject_of_study
from experiments.report.trained import DataPaths, StudyDataPaths
from experiments.runs.finding import find_run
from experiments.training.runner import DataSets

FORMATS = (".html", ".md", ".tex", ".csv")
GALLERY_SIZE = 48


@dataclass
class ReportKeys(DataPaths, MetricKeys):
    split: str | None = None  # a study's own, or else test

    def __post_init__(self) -> None:
        MetricKeys.__post_init__(self)
        if self.split not in (None, *SCORED_SPLITS):
            raise unknown("split", str(self.split), SCORED_SPLITS)


def report_study(design: Design, record: StudyRecord) -> Results:
    """Writes every format into the study's folder."""
    subject = subject_of_design(design, record)
    subject.measures.save_to = design.folder
    results = measure(subject, design.data_sets)
    _write(results, [design.folder / f"report{suffix}" for suffix in FORMATS], GALLERY_SIZE)
    return results


def report_runs(
    runs: Sequence[Path], overrides: Mapping[str, Any], outputs: Sequence[Path], gallery_size: int | None
) -> Results:
    for output in outputs:
        if output.suffix.lower() not in FORMATS or output.is_dir():
            raise UserError(f"-o takes a file that ends in {', '.join(FORMATS)}, and not {output}.")
    if len(runs) == 1 and names_a_study(str(runs[0])):
        design, _ = prepare_study(str(runs[0]), overrides)
        if not any(task.is_trained() for tasks in design.runs.values() for task in tasks.values()):
            raise UserError(
                f"No row of {runs[0]} has been trained in {design.runs_dir} with these keys. "
                "Give the keys that `captionrl ablate` had, or the study's folder."
            )
        results = measure(subject_of_design(design, StudyRecord.of(design, {})), design.data_sets, outputs)
    else:
        results = measure(
            _subject_of_paths(list(map(find_run, runs)), apply(ReportKeys, overrides)), DataSets(), outputs
        )
    _write(results, outputs, GALLERY_SIZE if gallery_size is None else gallery_size)
    return results


def subject_of_design(design: Design, record: StudyRecord, with_metrics: bool = True) -> ReportInput:
    places = {key: StudyDataPaths(**data_paths_of(task.stage)) for key, task in design.tasks.items() if task.split}
    subject = subject_of_study(record, design.runs_dir, places)
    return (
        replace(subject, measures=Measures(design.study.metrics, rewards_of_rows(design))) if with_metrics else subject
    )


def _subject_of_paths(runs: Sequence[Path], keys: ReportKeys) -> ReportInput:
    if len(runs) > 1 or not (runs[0] / RECORD_FILE).exists():
        return replace(subject_of_folders(runs, keys.split or "test", keys), measures=Measures(keys))
    record = StudyRecord.load(runs[0])
    runs_dir = runs[0].resolve().parent.parent
    subject = subject_of_study(replace(record, split=keys.split or record.split), runs_dir, keys)
    return replace(subject, measures=Measures(keys, read_from=runs[0]))


def _write(results: Results, outputs: Sequence[Path], gallery_size: int) -> None:
    page = partial(as_html, gallery_size=gallery_size)
    writers: dict[str, Callable[[Results], str | bytes]]
    writers = {".html": page, ".md": as_markdown, ".tex": as_latex, ".csv": as_csv}
    for output in outputs:
        content = writers[output.suffix.lower()](results)
        with atomic_write(output) as file:
            file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
