"""Study files: the rows, their controls, the seeds, and the keys that hold for all rows."""

import math
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from captionrl.errors import UserError, unknown
from captionrl.runtime.settings import require_range
from experiments.ablation.sweeps import Row, swept
from experiments.config.keys import apply, spelt
from experiments.config.metric_keys import MetricKeys
from experiments.config.plan import size_of
from experiments.config.recipe import SUFFIXES, Recipe, dotted_keys, located, read_yaml

BUILT_IN = {path.stem: path for path in sorted((Path(__file__).parents[1] / "studies").glob("*.yaml"))}
# Of the study, and not of its stages.
SETTINGS = {"title": None, "source": None, "seeds": [0, 1, 2], "split": "test", "resolution": None, "max_seeds": None}
SCORED_SPLITS = ("val", "test")
ROW_SETTINGS = ("recipe", "control", "steps_of", "published")
ROW_EXAMPLE = "scst: {recipe: rl-scst, control: another-row}"


@dataclass
class Precision:
    """Seeds are added until every interval of CIDEr is within ±`resolution`, or there are `max_seeds`."""

    resolution: float | None = None
    max_seeds: int = 12

    def __post_init__(self) -> None:
        require_range(self, "resolution", low=1e-6, high=10)
        require_range(self, "max_seeds", low=1, high=1000)


@dataclass
class Study:
    name: str
    title: str
    source: str | None  # of the published figures
    seeds: list[int]
    split: str
    rows: dict[str, Row]
    chosen: list[str]  # the rows that run, in the file's order
    layers: list[dict[str, Any]]  # the keys for all rows: each file's, then the command's
    precision: Precision
    metrics: MetricKeys
    command: str | None  # which runs it again


@dataclass
class _StudyFile:
    """The contents of a study file, together with those of the files that it extends."""

    settings: dict[str, Any] = field(default_factory=lambda: dict(SETTINGS))
    keys: list[tuple[Path, dict[str, Any]]] = field(default_factory=list)
    rows: dict[str, list[tuple[Path, dict[str, Any]]]] = field(default_factory=dict)
    chosen: Any = None


def names_a_study(reference: str) -> bool:
    return reference in BUILT_IN or reference.lower().endswith(SUFFIXES)


def read_study(reference: str, overrides: Mapping[str, Any]) -> Study:
    path, command = _find(reference), dict(overrides)
    study_file = _read(path)
    if "seed" in command and "seeds" not in command:
        command["seeds"] = command.pop("seed")
    settings = study_file.settings | {name: command.pop(name) for name in SETTINGS if name in command}
    asked = command.pop("rows", study_file.chosen)
    if settings["split"] not in SCORED_SPLITS:
        raise unknown("split", str(settings["split"]), SCORED_SPLITS)
    if not study_file.rows:
        raise UserError(f"{path} has no rows. Under 'rows:', write lines such as '{ROW_EXAMPLE}'.")

    given = _merged(study_file.keys, None) | command
    layers = [*(_merged([layer], size_of(given)) for layer in study_file.keys), command]
    rows = {name: _row(name, parts, given) for name, parts in study_file.rows.items()}
    metrics = _take_metrics(layers, rows.values(), size_of(given))
    for keys in (*layers, *(row.keys for row in rows.values())):
        for key in keys:
            if key.rpartition(".")[2] == "seed":
                raise UserError(f"A study sets each stage's seed itself. In place of '{key}', give seeds=0,1,2.")
    for row in rows.values():
        _check_references(row, rows)
    title, source = str(settings["title"] or path.stem), settings["source"] and str(settings["source"])
    seeds = _seeds(settings["seeds"])
    precision = {name: settings[name] for name in ("resolution", "max_seeds") if settings[name] is not None}
    if "resolution" not in precision and precision:
        raise UserError("max_seeds limits the seeds that resolution adds. Give one, such as resolution=0.01.")
    chosen, points = _chosen(asked, rows), swept(rows)
    typed = shlex.join(["captionrl", "ablate", reference, *(f"{key}={spelt(v)}" for key, v in overrides.items())])
    return Study(
        name=path.stem,
        title=title,
        source=source,
        seeds=seeds,
        split=settings["split"],
        rows={point.name: point for name in rows for point in points[name]},
        chosen=[point.name for name in chosen for point in points[name]],
        layers=layers,
        precision=apply(Precision, precision),
        metrics=metrics,
        command=typed,
    )


def _take_metrics(layers: list[dict[str, Any]], rows: Iterable[Row], size: str) -> MetricKeys:
    """The report measures them, so adding one trains nothing again. The stages get them only to choose a model by."""
    keys = {key: value for layer in layers for key, value in layer.items() if key.partition(".")[0] == "metrics"}
    of_rows = [row.keys | row.recipe.user_keys(size) for row in rows]
    if not any(key.rpartition(".")[2] == "monitor" for layer in (*layers, *of_rows) for key in layer):
        layers[:] = [{key: value for key, value in layer.items() if key not in keys} for layer in layers]
    return apply(MetricKeys, keys)


def _find(reference: str, beside: Path | None = None) -> Path:
    if not names_a_study(reference):
        raise unknown("study", reference, BUILT_IN)
    path = BUILT_IN.get(reference) or Path(located(reference, beside)).expanduser()
    if not path.is_file():
        raise UserError(f"There is no study file {reference}.")
    return path.resolve()


def _read(path: Path, extended_by: tuple[Path, ...] = ()) -> _StudyFile:
    if path in extended_by:
        raise UserError(f"{path} extends itself.")
    contents = read_yaml(path, "extends: rewards")
    parent, rows = contents.pop("extends", None), contents.pop("rows", None)
    study_file = _read(_find(str(parent), path.parent), (*extended_by, path)) if parent else _StudyFile()
    study_file.settings |= {name: contents.pop(name) for name in SETTINGS if name in contents}
    study_file.keys.append((path, contents))
    if not isinstance(rows, dict):
        if rows is not None and not study_file.rows:
            raise UserError(f"{path}: each of the rows needs a name, as in '{ROW_EXAMPLE}', with no dash before it.")
        study_file.chosen = study_file.chosen if rows is None else rows
        return study_file
    for label, row in rows.items():
        name = _name(label, f"{path}: a row's name")
        if row is None and name in study_file.rows:
            del study_file.rows[name]
        elif isinstance(row, dict | str):
            study_file.rows.setdefault(name, []).append((path, {"recipe": row} if isinstance(row, str) else row))
        else:
            raise UserError(f"{path}: the row '{name}' must hold a recipe and keys, as in '{ROW_EXAMPLE}'.")
    if study_file.chosen is not None:
        study_file.chosen = [
            name for name in [*_names(study_file.chosen, "rows"), *map(str, rows)] if name in study_file.rows
        ]
    return study_file


def _merged(parts: list[tuple[Path, dict[str, Any]]], size: str | None) -> dict[str, Any]:
    for path, part in parts:
        if "module" in part:
            raise UserError(f"{path}: 'module' belongs in a recipe. A study's rows name recipes.")
    return {key: value for path, part in parts for key, value in dotted_keys(path, part, size)}


def _row(name: str, parts: list[tuple[Path, dict[str, Any]]], given: Mapping[str, Any]) -> Row:
    if any(isinstance(part.get("paper"), int | float) for _, part in parts):
        raise UserError(f"In the row '{name}', 'paper' is a size. The paper's CIDEr goes in 'published'.")
    general = _merged(parts, None)
    if not general.get("recipe"):
        raise UserError(f"The row '{name}' needs a recipe, as in '{ROW_EXAMPLE}'.")
    try:
        recipe = Recipe.find(str(general["recipe"]))
    except UserError as error:
        raise UserError(f"In the row '{name}': {error}") from error
    keys = _merged(parts, size_of({**recipe.user_keys(None), **given, **general}))
    if wrong := [key for key in keys if key.partition(".")[0] in ROW_SETTINGS and "." in key]:
        raise UserError(f"The row '{name}' has '{wrong[0]}'. {wrong[0].partition('.')[0]} takes a plain value.")
    _, control, steps_of, published = (keys.pop(setting, None) for setting in ROW_SETTINGS)
    if published is not None and (type(published) not in (int, float) or not math.isfinite(published)):
        raise UserError(f"The row '{name}' has published: {published}. Give the paper's CIDEr as a number, like 1.154.")
    listed = [] if control is None else control if isinstance(control, list) else [control]
    controls = list(dict.fromkeys(_name(control_name, f"The control of '{name}'") for control_name in listed))
    steps_of = None if steps_of is None else _name(steps_of, f"steps_of in '{name}'")
    return Row(name, recipe, controls, steps_of, published, keys)


def _check_references(row: Row, rows: Mapping[str, Row]) -> None:
    for setting, name in [*(("control", control) for control in row.controls), ("steps_of", row.steps_of)]:
        if name == row.name:
            raise UserError(f"The row '{name}' names itself as its {setting}.")
        if name is not None and name not in rows:
            raise UserError(f"In the {setting} of '{row.name}': {unknown('row', name, rows)}")
    if row.steps_of is not None and (further := rows[row.steps_of].steps_of):
        raise UserError(f"'{row.name}' takes the steps of '{row.steps_of}', which takes those of '{further}'.")


def _chosen(asked: Any, rows: Mapping[str, Row]) -> list[str]:
    """The rows that were asked for, and each one's first control."""
    if asked is None:
        return list(rows)
    names = [asked] if isinstance(asked, str) and asked in rows else _names(asked, "rows")
    for name in names:
        if name not in rows:
            raise unknown("row", name, rows)
    wanted = {*names, *(control for name in names for control in rows[name].controls[:1])}
    return [name for name in rows if name in wanted]


def _seeds(value: Any) -> list[int]:
    names = _names(value, "seeds")
    if not all(re.fullmatch("[0-9]{1,9}", name) for name in names) or len(set(map(int, names))) < len(names):
        raise UserError(f"seeds must be different whole numbers, as in seeds=0,1,2, and not {', '.join(names)}.")
    return [int(name) for name in names]


def _names(value: Any, setting: str) -> list[str]:
    """From a YAML list, or from text with commas."""
    items = value if isinstance(value, list) else str(value).removeprefix("[").removesuffix("]").split(",")
    if not items or items == [""]:
        raise UserError(f"{setting} is empty. Name at least one, or leave it out.")
    return [_name(item, f"Each of {setting}").strip() for item in items]


def _name(value: Any, what: str) -> str:
    if isinstance(value, bool | dict | list) or value is None or not str(value).strip():
        raise UserError(f"{what} must be a word, and YAML read {value!r}. A word such as 'off' or 'no' needs quotes.")
    return str(value)
