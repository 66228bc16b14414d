"""The positions of the points and lines in the report's plots, in percent, so that the browser can scale them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from matplotlib.ticker import MaxNLocator

from experiments.report.results import MAIN, Results, RowResult

VALIDATION = f"val/{MAIN}"
CURVES = ("reward/", "loss/xe", "samples/entropy", "samples/length", "ren/spread")  # by how their names start
MOST_POINTS = 150
MARGIN = 0.05


class Axis:
    def __init__(self, values: Iterable[float], margin: float = MARGIN) -> None:
        finite = [value for value in values if math.isfinite(value)]
        low, high = min(finite), max(finite)
        padding = (high - low) * margin if high > low else max(abs(low) * MARGIN, 0.001)
        self.low, self.high = low - padding, high + padding

    def at(self, value: float) -> float:
        return round(100 * min(1, max(0, (value - self.low) / (self.high - self.low))), 2)

    def ticks(self) -> list[tuple[float, str]]:
        values = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(self.low, self.high)
        return [(self.at(value), f"{round(value, 10) + 0:,g}") for value in values if self.low <= value <= self.high]


class Places(Axis):
    """Evenly spaced values, which suits rates, weights and names alike."""

    def __init__(self, labels: Sequence[str]) -> None:
        super().__init__([-0.5, len(labels) - 0.5], margin=0)
        self.labels = labels

    def ticks(self) -> list[tuple[float, str]]:
        return [(self.at(place), label) for place, label in enumerate(self.labels)]


@dataclass
class Line:
    row: int
    mean: str  # SVG points
    band: str  # from the lowest seed to the highest


@dataclass
class Chart:
    name: str
    x: Axis
    y: Axis
    lines: list[Line]


def difference_axis(results: Results, metric: str) -> Axis:
    intervals = [comparison.intervals[metric] for comparison in results.comparisons]
    published = [comparison.published or 0 for comparison in results.comparisons if metric == MAIN]
    ends = [end for interval in intervals for end in (interval.low, interval.difference, interval.high)]
    return Axis([0, *published, *ends])


def curve_charts(results: Results) -> list[Chart]:
    logged = {name for row in results.rows for point in row.first.stage.curves for name in point}
    names = [VALIDATION, *(name for start in CURVES for name in sorted(logged) if name.startswith(start))]
    charts = []
    for name in names:
        curves = {number: curve for number, row in enumerate(results.rows) if len(curve := _curve(row, name))}
        if curves:
            points = np.vstack(list(curves.values()))
            x, y = Axis(points[:, 0], margin=0.02), Axis(points[:, 1:].ravel())
            charts.append(Chart(name, x, y, [_line(number, curve, x, y) for number, curve in curves.items()]))
    return charts


def sweep_charts(results: Results) -> list[Chart]:
    """For each row that has a list of values, and each score: the score against those values."""
    sweeps: dict[tuple[str, str], dict[str, RowResult]] = defaultdict(dict)
    for row in results.rows:
        if point := row.entry.sweep:
            sweeps[point.row, point.key][point.value] = row
    charts = []
    for ((name, key), rows), metric in product(sweeps.items(), [MAIN, *results.more_metrics]):
        scores = [[run.scores[metric] for run in row.runs.values()] for row in rows.values()]
        curve = np.array([(place, np.mean(seeds), min(seeds), max(seeds)) for place, seeds in enumerate(scores)])
        x, y = Places(list(rows)), Axis(curve[:, 1:].ravel())
        charts.append(Chart(f"{name}: {metric} by {key}", x, y, [_line(0, curve, x, y)]))
    return charts


def _curve(row: RowResult, name: str) -> np.ndarray:
    """(points, 4): the step, and the mean, minimum and maximum over seeds. Only validation includes earlier stages."""
    values = defaultdict(list)
    for run in row.runs.values():
        earlier_steps = 0
        for stage in run.stage.lineage():
            if name == VALIDATION or stage is run.stage:
                for point in stage.curves:
                    if name in point and (
                        point["step"] or not earlier_steps
                    ):  # step 0 repeats the earlier stage's best
                        values[earlier_steps + point["step"]].append(point[name])
            earlier_steps += stage.folder.steps_done()
    curve = np.array([(step, np.mean(seeds), min(seeds), max(seeds)) for step, seeds in sorted(values.items())])
    if len(curve) > MOST_POINTS:
        return np.stack([part.mean(0) for part in np.array_split(curve, MOST_POINTS)])
    return curve


def _line(row: int, curve: np.ndarray, x: Axis, y: Axis) -> Line:
    mean, lowest, highest = (
        [f"{x.at(point[0])},{100 - y.at(point[part]):.2f}" for point in curve] for part in (1, 2, 3)
    )
    return Line(row, " ".join([mean[0], *mean]), " ".join([*lowest, *highest[::-1]]))  # a lone point shows as a dot
