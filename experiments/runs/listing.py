"""What a runs folder holds, for `captionrl runs`."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import Timeout

from captionrl.errors import UserError
from captionrl.runtime.progress import readable_size
from experiments.config.keys import spelt
from experiments.config.stored import typed_settings
from experiments.runs.finding import stage_name
from experiments.tables import table
from experiments.training.folders import StageFolder, stage_lock

AGES = {"d": 86_400, "h": 3600, "min": 60}


@dataclass
class Listed:
    dir: str
    stage: str
    names: list[str]
    seconds_old: float
    bytes: int
    state: str = "damaged"  # or finished, running or stopped
    data: str | None = None
    val: dict[str, float] = field(default_factory=dict)
    keys: dict[str, Any] = field(default_factory=dict)  # those in which the runs of this stage differ


def list_runs(runs_dir: Path) -> list[Listed]:
    """Oldest first."""
    if not runs_dir.is_dir():
        raise UserError(f"There is no folder {runs_dir}. Give the one that training had as runs_dir.")
    entries = sorted(path.parent for path in runs_dir.glob("[!.]*/run.json"))
    links = {path: path.resolve() for path in entries if path.is_symlink()}
    now = time.time()
    runs = [
        _describe(path, [link.name for link, target in links.items() if target == path.resolve()], now)
        for path in entries
        if path not in links
    ]
    for stage in {run.stage for run in runs}:
        _keep_differing_keys([run for run in runs if run.stage == stage and run.keys])
    return sorted(runs, key=lambda run: -run.seconds_old)


def folder_size(path: Path) -> int:
    size = 0
    for file in path.rglob("*"):
        with suppress(FileNotFoundError):  # a running stage replaces its files
            size += file.lstat().st_size * file.is_file()
    return size


def _describe(path: Path, names: list[str], now: float) -> Listed:
    age = now - max(file.stat().st_mtime for file in (path / "run.json", path / "curves.jsonl") if file.exists())
    run = Listed(str(path.absolute()), stage_name(path) or path.name, names, age, folder_size(path))
    with suppress(UserError, FileNotFoundError):
        folder = StageFolder(path)
        result, run.keys = folder.result(), typed_settings(folder.config())
        run.data, run.val = run.keys.pop("data"), result["val"] if result else {}
        run.state = "finished" if result else "running" if _is_locked(folder) else "stopped"
    return run


def _is_locked(folder: StageFolder) -> bool:
    try:
        with stage_lock(folder.path.parent, (folder.origin() or {})["key"]).acquire(0):
            return False
    except Timeout:
        return True
    except OSError:  # the folder is read-only
        return False


def _keep_differing_keys(runs: Sequence[Listed]) -> None:
    """A size sets dozens of keys, so the others are compared only within a size."""
    sizes, settings = {run.keys.get("size") for run in runs}, [run.keys for run in runs]
    for run in runs:
        others = [keys for keys in settings if keys.get("size") == run.keys.get("size")]
        run.keys = {
            key: value
            for key, value in run.keys.items()
            if any(keys.get(key) != value for keys in others) or (key == "size" and len(sizes) > 1)
        }


def runs_table(runs: Sequence[Listed]) -> str:
    rows = [["run", "name", "data", "state", "val CIDEr", "age", "size", "keys that differ"]]
    for run in runs:
        score = f"{run.val['CIDEr']:.3f}" if "CIDEr" in run.val else ""
        age = next(
            (f"{run.seconds_old // size:.0f} {unit}" for unit, size in AGES.items() if run.seconds_old >= size), "now"
        )
        keys = " ".join(f"{key}={spelt(value)}" for key, value in run.keys.items())
        about = Path(run.dir).name, ", ".join(run.names), Path(run.data or "").name, run.state
        rows.append([*about, score, age, readable_size(run.bytes), keys])
    return table(rows, left=(0, 1, 2, 3, 7))
