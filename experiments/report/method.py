"""What was run, as the stages' own folders tell it: enough for a reader to judge the study and to repeat it."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

from datamodules.records import SPLITS
from experiments.config.keys import spelt
from experiments.config.stored import typed_settings
from experiments.report.results import Comparison, Results, RowResult
from experiments.report.trained import Trained


def what_was_run(results: Results) -> list[str]:
    lines = [*dict.fromkeys(map(_data, results.rows)), *map(_training, results.rows)]
    lines += map(_difference, results.comparisons)
    stages = [stage for row in results.rows for run in row.runs.values() for stage in run.stage.lineage()]
    lines += dict.fromkeys(_software(start) for stage in stages for start in stage.origin.get("starts", ()))
    words = shlex.split(results.subject.command or "")
    return lines + [f"To repeat it: {shlex.join(map(_without_folders, words))}"] * bool(words)


def _data(row: RowResult) -> str:
    data = row.first.data
    images = Counter(image.split for image in data.images)
    sizes = ", ".join(f"{images[split]:,} {split}" for split in SPLITS if images[split])
    return f"Data: {Path(data.source).name}, with {sizes} images, and features of {data.spec.name}."


def _training(row: RowResult) -> str:
    stages = ", then ".join(
        f"{stage.name} ({stage.folder.steps_done():,} steps)" for stage in row.first.stage.lineage()
    )
    return f"{row.name}: {stages}. Seeds: {', '.join(map(str, row.runs))}."


def _difference(comparison: Comparison) -> str:
    row, control = comparison.row, comparison.control
    parts = []
    for own, other in zip_longest(row.first.stage.lineage(), control.first.stage.lineage()):
        if not (own and other):
            parts.append(f"the further stage {own.name}" if own else f"no stage like {other.name}")
        elif ("rewards" in own.config) != ("rewards" in other.config):
            parts.append("RL in place of XE" if "rewards" in own.config else "XE in place of RL")
        elif changes := ", ".join(_changed_keys(own, other)):
            parts.append(f"in {own.name}, {changes}")
    if row.first.stage.unknown_start() != control.first.stage.unknown_start():
        parts.append("the model that it starts from")
    return f"{row.name} differs from {control.name} by: {'; '.join(parts) or 'none of its own settings'}."


def _changed_keys(stage: Trained, control: Trained) -> Iterator[str]:
    own, other = (typed_settings(each.config) | {"seed": None} for each in (stage, control))
    for key in own | other:
        if own.get(key) != other.get(key):
            value, was = (_without_folders(spelt(settings.get(key))) for settings in (own, other))
            yield f"{key}={value}" + (f" (not {'the same' if was == value else was})" if key in other else "")


def _without_folders(text: str) -> str:
    """A report is shared, and the folders of its author's machine are nothing to its reader."""
    return re.sub(r"(?:^|(?<=[=,]))/[^,]*/(?=[^,])", "…/", text)


def _software(start: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in start.get("versions", {}).items())
    precision = f" in {start['precision']}" if "precision" in start else ""
    commit = f", at commit {start['commit']}" if start.get("commit") else ""
    return f"Trained on {start.get('device')}{precision}, with {versions}{commit}."
