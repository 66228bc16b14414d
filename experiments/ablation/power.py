"""What narrower intervals would cost, judged by the seeds that have finished."""

from collections.abc import Sequence
from typing import NamedTuple

from captionrl.metrics.intervals import LEAST_SEEDS
from experiments.ablation.design import Design
from experiments.ablation.forecast import readable_time
from experiments.ablation.record import StudyRecord
from experiments.report.command import subject_of_design
from experiments.report.results import MAIN, USUAL_RESOLUTION, measure
from experiments.tables import table


class Power(NamedTuple):
    row: str
    control: str
    seeds: int
    half_width: float
    resolution: float
    seeds_needed: int | None  # None if the images alone vary more
    seconds: float | None  # to train both rows with the seeds that are missing, on one device


def estimate_power(design: Design) -> list[Power]:
    """Of the comparisons that have two finished seeds or more."""
    record, resolution = StudyRecord.of(design, {}), design.study.precision.resolution or USUAL_RESOLUTION
    record.resolution = None  # which would widen the intervals
    for row in record.rows:
        row.runs = [run for run in row.runs if design.runs[row.name][run.seed].is_done()]
    if sum(len(row.runs) > 1 for row in record.rows) < 2:
        return []
    estimates = []
    for comparison in measure(subject_of_design(design, record, with_metrics=False), design.data_sets).comparisons:
        interval, rows = comparison.intervals[MAIN], (comparison.row, comparison.control)
        if interval.seeds > 1:
            needed = interval.spread.seeds_for(resolution, LEAST_SEEDS)
            if needed:  # `resolution` takes one more, to see that the interval stays narrow
                needed = max(interval.seeds, needed + bool(design.study.precision.resolution))
            tasks = {task for row in rows for task in design.runs[row.name][row.first.stage.seed].with_inputs()}
            per_seed = sum((task.folder.result() or {}).get("seconds", 0) for task in tasks)
            seconds = None if needed is None else per_seed * (needed - interval.seeds)
            now = interval.seeds, interval.half_width
            estimates.append(Power(rows[0].name, rows[1].name, *now, resolution, needed, seconds))
    return estimates


def describe_power(estimates: Sequence[Power]) -> str:
    if not estimates:
        return ""
    rows = [["row", "control", "seeds", "interval", f"seeds for ±{estimates[0].resolution}", "more training"]]
    for each in estimates:
        cost = ["too few images", ""] if each.seconds is None else [str(each.seeds_needed), readable_time(each.seconds)]
        rows.append([each.row, each.control, str(each.seeds), f"±{each.half_width:.3f}", *cost])
    return f"\n\nA rough estimate from the finished seeds, for {MAIN}:\n{table(rows, left=range(2))}"
