"""The report's two tables and their captions, independent of the output format."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from captionrl.metrics.intervals import Interval
from datamodules.annotations.entries import count
from experiments.report.results import CANNOT_TELL, MAIN, NO_EFFECT, Results, RowResult


@dataclass
class Sheet:
    caption: str
    columns: dict[str, list[str]]  # by heading
    text: tuple[str, ...]  # the headings of the columns that hold no numbers

    def __post_init__(self) -> None:
        self.columns = {heading: cells for heading, cells in self.columns.items() if any(cells)}

    @property
    def lines(self) -> list[tuple[str, ...]]:
        return list(zip(*self.columns.values(), strict=True))

    def spelt(self, text: Callable[[str], str], number: Callable[[str], str] = str) -> list[tuple[str, ...]]:
        """The headings and then the lines, with each cell passed through the format's `text` or `number` function."""
        columns = (
            [text(name), *map(text if name in self.text else number, cells)] for name, cells in self.columns.items()
        )
        return list(zip(*columns, strict=True))


def signed(value: float | None) -> str:
    """A small value gets another digit, so that an interval which leaves out zero does not seem to end there."""
    return "" if value is None else f"{value:+.{4 if 0 < abs(value) < 0.0005 else 3}f}"


def with_interval(interval: Interval) -> str:
    return f"{signed(interval.difference)} ({signed(interval.low)} to {signed(interval.high)})"


def score_sheet(results: Results) -> Sheet:
    rows, subject = results.rows, results.subject
    columns = {
        "row": [row.name for row in rows],
        MAIN: [f"{row.mean(MAIN):.3f}" for row in rows],
        "its range over seeds": [_seed_range(row) for row in rows],
        "in the paper": ["" if row.entry.published is None else f"{row.entry.published:.3f}" for row in rows],
        **{name: [f"{row.mean(name):.3f}" for row in rows] for name in results.metrics if name not in (MAIN, "length")},
        "words": [f"{row.mean('length'):.1f}" for row in rows],
        "steps": [f"{row.steps:,}{'+' if row.first.stage.unknown_start() else ''}" for row in rows],
        "seeds": [str(len(row.runs)) for row in rows],
    }
    caption = f"Scores on {count(len(results.images), f'{subject.split} image')}, averaged over the seeds."
    if subject.source and any(row.entry.published is not None for row in rows):
        caption += f" The paper is {subject.source}: compare its differences with these, and not its scores."
    return Sheet(caption, columns, ("row",))


def difference_sheet(results: Results) -> Sheet:
    comparisons = results.comparisons
    intervals = [comparison.intervals[MAIN] for comparison in comparisons]
    columns = {
        "row": [comparison.row.name for comparison in comparisons],
        "control": [comparison.control.name for comparison in comparisons],
        "difference": [signed(interval.difference) for interval in intervals],
        "95% interval": [f"{signed(interval.low)} to {signed(interval.high)}" for interval in intervals],
        "in the paper": [signed(comparison.published) for comparison in comparisons],
        "verdict": [comparison.verdict() for comparison in comparisons],
        **{name: [with_interval(each.intervals[name]) for each in comparisons] for name in results.more_metrics},
    }
    more = ", and the same for the last columns" * bool(results.more_metrics)
    caption = f"Each row's {MAIN} minus its control's{more}. {coverage(results)}"
    return Sheet(caption, columns, ("row", "control", "verdict"))


def sheets(results: Results) -> list[Sheet]:
    return [sheet for sheet in (score_sheet(results), difference_sheet(results)) if sheet.columns]


def with_short_verdicts(sheet: Sheet) -> Sheet:
    """For a printed page, whose width is fixed: the caption gives the reason once."""
    verdicts = sheet.columns.get("verdict", [])
    if CANNOT_TELL not in verdicts:
        return sheet
    short, _, reason = CANNOT_TELL.partition(": ")
    columns = sheet.columns | {"verdict": [short if verdict == CANNOT_TELL else verdict for verdict in verdicts]}
    return Sheet(f"{sheet.caption} “{short.capitalize()}” means that {reason}.", columns, sheet.text)


def coverage(results: Results) -> str:
    several = any(comparison.intervals[MAIN].seeds > 1 for comparison in results.comparisons)
    return f"The intervals are paired, and cover {'both seeds and images' if several else 'images but not seeds'}."


def headline(results: Results) -> str:
    outcomes = Counter(comparison.outcome() for comparison in results.comparisons)
    if not outcomes:
        return "No row has a control to be compared with."
    parts = [f"{outcomes[name]} {name}" for name in ("better", "worse") if outcomes[name]]
    parts += [f"{outcomes[NO_EFFECT]} with at most a small effect"] * bool(outcomes[NO_EFFECT])
    parts += [f"{outcomes['undecided']} that the data cannot decide"] * bool(outcomes["undecided"])
    by_chance = sum(comparison.may_be_chance() for comparison in results.comparisons)
    doubt = f" Of the differences, {by_chance} may be chance." * bool(by_chance)
    return f"{count(outcomes.total(), 'comparison')} of {MAIN} with a control: {', '.join(parts)}.{doubt}"


def _seed_range(row: RowResult) -> str:
    scores = [run.scores[MAIN] for run in row.runs.values()]
    return f"{min(scores):.3f} to {max(scores):.3f}" if len(scores) > 1 else ""
