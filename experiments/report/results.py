"""Scores each row, and compares it with its controls."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from captionrl.errors import UserError
from captionrl.metrics import score_captions
from captionrl.metrics.intervals import Interval, image_values, paired_interval
from captionrl.runtime.files import refuse_to_overwrite
from captionrl.runtime.progress import notice
from datamodules.prepared import PreparedData
from datamodules.records import ImageRecord
from experiments.ablation.cautions import ONE_SEED, Training, cautions
from experiments.evaluation.held_out import held_out_data
from experiments.report.subject import Entry, ReportInput
from experiments.report.trained import Trained
from experiments.training.folders import kept_start
from experiments.training.runner import DataSets

MAIN = "CIDEr"
COMPARED = (MAIN, "BLEU-4", "ROUGE-L")
CANNOT_TELL = "cannot tell: the interval includes zero"


@dataclass
class Run:
    stage: Trained
    data: PreparedData
    captions: list[str]
    scores: dict[str, float]
    values: dict[str, np.ndarray]  # of each image, for the metrics that are compared


@dataclass
class RowResult:
    entry: Entry
    runs: dict[int, Run]  # by seed

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def first(self) -> Run:
        return next(iter(self.runs.values()))

    @cached_property
    def steps(self) -> int:
        return sum(stage.folder.steps_done() for stage in self.first.stage.lineage())

    @property
    def training(self) -> Training:
        stages = [run.stage for run in self.runs.values()]
        starts = {start for stage in stages if (start := stage.unknown_start())}
        return Training(self.name, self.entry.controls, self.steps, {stage.key for stage in stages}, starts)

    def untrained_stages(self) -> Iterator[str]:
        """Where no epoch beat a stage's starting model, the row does not show that stage's method."""
        seeds: dict[str, list[str]] = defaultdict(list)
        for seed, run in self.runs.items():
            for stage in run.stage.lineage():
                if kept_start(stage.folder.result() or {}):
                    seeds["its last stage" if stage is run.stage else f"its stage {stage.name}"].append(str(seed))
        for stage_name, stage_seeds in seeds.items():
            yield (
                f"{self.name}, with seed{'s' * (len(stage_seeds) > 1)} {', '.join(stage_seeds)}: "
                f"{stage_name} kept its starting model, which training did not beat in validation."
            )

    def mean(self, metric: str) -> float:
        return float(np.mean([run.scores[metric] for run in self.runs.values()]))


@dataclass
class Comparison:
    row: RowResult
    control: RowResult
    intervals: dict[str, Interval]

    @property
    def published(self) -> float | None:
        row_score, control_score = self.row.entry.published, self.control.entry.published
        return None if row_score is None or control_score is None else row_score - control_score

    @property
    def equal_steps(self) -> bool:
        row, control = self.row.training, self.control.training
        return row.starts_like(control) and row.steps == control.steps

    def outcome(self, metric: str = MAIN) -> str:
        interval = self.intervals[metric]
        return "undecided" if interval.includes_zero else "better" if interval.difference > 0 else "worse"

    def verdict(self, metric: str = MAIN) -> str:
        interval = self.intervals[metric]
        if interval.low == interval.high == 0:
            return "no difference on any image"
        if interval.includes_zero:
            return CANNOT_TELL
        doubts = ["one seed"] * (interval.seeds == 1) + ["unequal steps"] * (not self.equal_steps)
        return self.outcome(metric) + f" ({', '.join(doubts)})" * bool(doubts)


@dataclass
class Results:
    subject: ReportInput
    images: list[ImageRecord]
    rows: list[RowResult]  # those with at least one finished seed
    comparisons: list[Comparison]

    def notes(self) -> Iterator[str]:
        """What a reader must know before trusting the table."""
        for entry in self.subject.entries:
            for reason in dict.fromkeys(entry.missing.values()):
                lost = [str(seed) for seed, other in entry.missing.items() if other == reason]
                yield f"{entry.name}, with seed{'s' * (len(lost) > 1)} {', '.join(lost)}, {reason}"
        yield from cautions([row.training for row in self.rows])
        for comparison in self.comparisons:
            row, control, seeds = comparison.row, comparison.control, comparison.intervals[MAIN].seeds
            if seeds < max(len(row.runs), len(control.runs)):
                yield f"{row.name} is compared with {control.name} on only {seeds} of the seeds."
        if any(comparison.intervals[MAIN].seeds == 1 for comparison in self.comparisons):
            yield ONE_SEED
        for row in self.rows:
            yield from row.untrained_stages()


def measure(subject: ReportInput, data_sets: DataSets, outputs: Sequence[Path] = ()) -> Results:
    """`outputs` are the files that the report will go to. They are checked before any caption is decoded."""
    stages = [stage for entry in subject.entries for stage in entry.runs.values()]
    if not stages:
        reasons = "".join(f"\n  {note}" for note in Results(subject, [], [], []).notes())
        raise UserError(f"No row has a result.{reasons}")
    loaded = {stage: data_sets.read(stage.data_settings()) for stage in stages}
    for output in outputs:
        refuse_to_overwrite(
            output, (file for prepared in set(loaded.values()) for file in prepared.input_files()), "-o"
        )
    data = {stage: held_out_data(prepared, subject.split, stage.folder.path) for stage, prepared in loaded.items()}
    new_notices = [line for stage in stages for line in data[stage].notices if line not in loaded[stage].notices]
    for line in dict.fromkeys(new_notices):
        notice(line)
    images = _common_images(data, subject.split)
    references = [image.captions for image in images]

    def run(stage: Trained) -> Run:
        captions = stage.captions(subject.split, data[stage])
        scores = score_captions(captions, references)
        return Run(stage, data[stage], captions, scores.corpus, {name: image_values(scores, name) for name in COMPARED})

    finished = [entry for entry in subject.entries if entry.runs]
    rows = {
        entry.name: RowResult(entry, {seed: run(stage) for seed, stage in entry.runs.items()}) for entry in finished
    }
    comparisons = [_compare(row, rows[name]) for row in rows.values() for name in row.entry.controls if name in rows]
    return Results(subject, images, list(rows.values()), comparisons)


def _common_images(data: dict[Trained, PreparedData], split: str) -> list[ImageRecord]:
    scored = {prepared: [image for image in prepared.images if image.split == split] for prepared in data.values()}
    described = {prepared: [(image.id, image.captions) for image in images] for prepared, images in scored.items()}
    first, *other_stages = data
    for stage in other_stages:
        if described[data[stage]] != described[data[first]]:
            raise UserError(
                f"{first.folder.path} and {stage.folder.path} have different {split} images, "
                "so they cannot be compared. Leave one out, or score both on the same data with data=PATH."
            )
    return scored[data[first]]


def _compare(row: RowResult, control: RowResult) -> Comparison:
    """Pairs runs by seed, since those share earlier stages and batches. With no seed in common, any pairing is fair."""
    shared = [(run, control.runs[seed]) for seed, run in row.runs.items() if seed in control.runs]
    pairs = shared or list(zip(row.runs.values(), control.runs.values(), strict=False))
    differences = {
        name: np.stack([row_run.values[name] - control_run.values[name] for row_run, control_run in pairs])
        for name in COMPARED
    }
    return Comparison(row, control, {name: paired_interval(values) for name, values in differences.items()})
