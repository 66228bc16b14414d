"""Scores each row, and compares it with its controls."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from captionrl.errors import UserError
from captionrl.metrics import score_captions
from captionrl.metrics.intervals import SIGNIFICANCE, Interval, holm, image_values, is_resolved, paired_interval
from captionrl.metrics.scores import LOWER_IS_BETTER, TAKEN_NAMES
from captionrl.runtime.files import refuse_to_overwrite
from captionrl.runtime.progress import notice
from datamodules.prepared import PreparedData
from datamodules.records import ImageRecord
from experiments.ablation.cautions import ONE_SEED, Training, cautions
from experiments.evaluation.held_out import held_out_data
from experiments.report.measures import Captions
from experiments.report.subject import Entry, ReportInput
from experiments.report.trained import Trained
from experiments.training.folders import kept_start
from experiments.training.runner import DataSets
from rewards.registry import REWARDS

MAIN = "CIDEr"
USUAL = (MAIN, "BLEU-4", "ROUGE-L")
USUAL_RESOLUTION = 0.01  # about the gains that both papers report
CANNOT_TELL = "cannot tell: the interval includes zero"
NO_EFFECT, MAY_BE_CHANCE = "no-effect", "may be chance"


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
    differences: dict[str, np.ndarray]  # (seeds, images), for each metric
    resolution: float | None
    corrected_p: dict[str, float] = field(default_factory=dict)  # for the number of comparisons in the report

    @cached_property
    def intervals(self) -> dict[str, Interval]:
        return {
            name: paired_interval(values, self.resolution or 0 if name == MAIN else 0)
            for name, values in self.differences.items()
        }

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
        if interval.includes_zero:
            is_narrow = metric == MAIN and interval.half_width <= (self.resolution or USUAL_RESOLUTION)
            return NO_EFFECT if is_narrow and not self.scores_nothing(metric) else "undecided"
        rose = interval.difference > 0
        if metric not in TAKEN_NAMES - {"length"} and metric not in REWARDS and not metric.startswith("reward/"):
            return "higher" if rose else "lower"  # which way is better is for the reader to say
        return "better" if rose != (metric in LOWER_IS_BETTER) else "worse"

    def verdict(self, metric: str = MAIN) -> str:
        interval, outcome = self.intervals[metric], self.outcome(metric)
        if metric == MAIN and self.scores_nothing(metric):
            return "cannot tell: every score is 0"
        if not self.differences[metric].any():
            return "no difference on any image"
        if outcome == "undecided":
            return CANNOT_TELL
        doubts = ["one seed"] * (interval.seeds == 1) + ["unequal steps"] * (not self.equal_steps)
        doubts += [MAY_BE_CHANCE] * self.may_be_chance(metric)
        if outcome == NO_EFFECT:
            outcome = f"no effect larger than {math.ceil(1000 * max(-interval.low, interval.high)) / 1000:.3f}"
        return outcome + f" ({', '.join(doubts)})" * bool(doubts)

    def scores_nothing(self, metric: str) -> bool:
        """Then the score is blind to any difference, as on a few images or for models that have hardly trained."""
        return not (self.row.mean(metric) or self.control.mean(metric))

    def may_be_chance(self, metric: str = MAIN) -> bool:
        return not self.intervals[metric].includes_zero and self.corrected_p[metric] >= SIGNIFICANCE


@dataclass
class Results:
    subject: ReportInput
    images: list[ImageRecord]
    rows: list[RowResult]  # those with at least one finished seed
    comparisons: list[Comparison]

    @property
    def metrics(self) -> list[str]:
        return list(self.rows[0].first.values)

    @property
    def more_metrics(self) -> list[str]:
        return [metric for metric in self.metrics if metric not in USUAL]

    def unresolved(self) -> list[Comparison]:
        """Those for which a study with a resolution wants more seeds."""
        resolution = self.subject.resolution
        return [each for each in self.comparisons if resolution and not is_resolved(each.differences[MAIN], resolution)]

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
        if any(comparison.may_be_chance() for comparison in self.comparisons):
            yield (
                f"“{MAY_BE_CHANCE.capitalize()}” marks a difference that is not significant after Holm's correction "
                f"for {len(self.comparisons)} comparisons."
            )
        if wide := [each for each in self.unresolved() if each.intervals[MAIN].half_width > (each.resolution or 0)]:
            yield f"{len(wide)} of the intervals are still wider than ±{self.subject.resolution}. Raise max_seeds."
        yield from self.subject.measures.notes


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

    def scored(stage: Trained) -> Run:
        captions = stage.captions(subject.split, data[stage])
        scores = score_captions(captions, references)
        return Run(stage, data[stage], captions, scores.corpus, {name: image_values(scores, name) for name in USUAL})

    finished = [entry for entry in subject.entries if entry.runs]
    rows = {
        entry.name: RowResult(entry, {seed: scored(stage) for seed, stage in entry.runs.items()}) for entry in finished
    }
    runs = [run for row in rows.values() for run in row.runs.values()]
    captions = [Captions(run.captions, run.data, run.stage.config) for run in runs]
    for name, values in subject.measures.measure(captions, subject.split).items():
        for each, of_images in zip(runs, values, strict=True):
            each.scores[name], each.values[name] = float(of_images.mean()), of_images

    pairs = [(row, rows[name]) for row in rows.values() for name in row.entry.controls if name in rows]
    comparisons = [Comparison(row, control, _differences(row, control), subject.resolution) for row, control in pairs]
    for name in runs[0].values:
        corrected = holm([comparison.intervals[name].p_value for comparison in comparisons])
        for comparison, p_value in zip(comparisons, corrected, strict=True):
            comparison.corrected_p[name] = p_value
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


def _differences(row: RowResult, control: RowResult) -> dict[str, np.ndarray]:
    """Pairs runs by seed, since those share earlier stages and batches. With no seed in common, any pairing is fair."""
    shared = [(run, control.runs[seed]) for seed, run in row.runs.items() if seed in control.runs]
    pairs = shared or list(zip(row.runs.values(), control.runs.values(), strict=False))
    return {
        name: np.stack([row_run.values[name] - control_run.values[name] for row_run, control_run in pairs])
        for name in row.first.values
    }
