"""Warnings about comparisons that are unfair or weaker than they look. The plan and the report both print them."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

ONE_SEED = "With one seed, an interval covers only the choice of images. Another seed may give another answer."


class Training(NamedTuple):
    """How a row is trained."""

    name: str
    controls: Sequence[str]
    steps: int
    keys: set[str]  # of its last stage, one for each seed
    starts: set[str]  # the models that its seeds start from, where their steps are unknown

    def starts_like(self, other: Training) -> bool:
        return self.starts == other.starts or bool(self.starts & other.starts)  # one of them may lack a seed


def cautions(rows: Sequence[Training]) -> Iterator[str]:
    by_name = {row.name: row for row in rows}
    pairs = [(row, by_name[name]) for row in rows for name in row.controls if name in by_name]
    for row, control in pairs:
        if not row.starts_like(control):
            yield f"{row.name} and {control.name} start from different models, whose steps are unknown."
        elif row.steps != control.steps:
            yield (
                f"{row.name} has {row.steps:,} steps and its control {control.name} has {control.steps:,}, "
                "so part of their difference may come from training longer."
            )
    for first, second in combinations(rows, 2):
        if first.keys & second.keys:
            yield (
                f"{first.name} and {second.name} are the same model. "
                "A key that is set for all rows may have removed their difference."
            )
    if names := [row.name for row in rows if 0 < len(row.starts) < len(row.keys)]:
        yield f"All seeds of {', '.join(names)} start from one model, so the intervals leave out that model's own seed."
