"""A study's rows, and the rows that a list of values stands for."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from captionrl.errors import UserError
from experiments.config.keys import spelt
from experiments.config.recipe import Recipe


@dataclass
class SweepPoint:
    row: str
    key: str
    value: str


@dataclass
class Row:
    name: str
    recipe: Recipe
    controls: list[str]
    steps_of: str | None  # its last stage trains until it has taken as many steps as that row
    published: float | None  # the paper's CIDEr
    keys: dict[str, Any]
    sweep: SweepPoint | None = None


def swept(rows: Mapping[str, Row]) -> dict[str, list[Row]]:
    """A row that gives a key a list of values becomes one row for each value."""
    points = {name: _points(row) for name, row in rows.items()}
    for row in rows.values():
        for other in filter(None, [*row.controls, row.steps_of]):
            if points[other][0].sweep:
                raise UserError(f"'{row.name}' refers to '{other}', which has several values. Refer to a plain row.")
    names = [point.name for of_row in points.values() for point in of_row]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UserError(f"Two rows would be called '{repeated[0]}'. Rename one, or leave out the repeated value.")
    return points


def _points(row: Row) -> list[Row]:
    listed = [key for key, value in row.keys.items() if isinstance(value, list)]
    if not listed:
        return [row]
    if len(listed) > 1 or not row.keys[listed[0]]:
        raise UserError(f"The row '{row.name}' may give one key a list of values. It has {', '.join(listed)}.")
    (key,) = listed
    return [
        replace(
            row,
            name=f"{row.name}-{_label(value)}",
            published=None,
            keys=row.keys | {key: value},
            sweep=SweepPoint(row.name, key, _label(value)),
        )
        for value in row.keys[key]
    ]


def _label(value: Any) -> str:
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else spelt(value)
