"""Finding a stage's folder by a recipe's name, or by a name that the user gave it."""

import re
from contextlib import suppress
from pathlib import Path

from captionrl.errors import UserError
from captionrl.runtime.files import atomic_write
from captionrl.runtime.progress import notice

RUNS_DIR = Path("runs")
FOLDER_NAME = re.compile(r"(.+)-[0-9a-f]{12}")


def find_run(given: Path, runs_dir: Path = RUNS_DIR) -> Path:
    """A path that exists is itself. Otherwise it is looked for where it points, and then in `runs_dir`."""
    given = given.expanduser()
    for place in (given, runs_dir / given):
        if place.is_symlink() and (place / "run.json").exists():
            return place.resolve()  # its earlier stages lie beside the folder itself
        if place.exists():
            return place
        if latest := _latest_run(place.parent, place.name):
            notice(f"Using {latest}, the latest run of {place.name}.")
            return latest
    return given  # whoever opens it says what is missing


def _latest_run(runs_dir: Path, stage: str) -> Path | None:
    """The one that `train` last delivered, so that a study or a search does not change what the name means."""
    with suppress(OSError, ValueError):
        delivered = runs_dir / _latest_record(runs_dir, stage).read_text("utf-8")
        if (delivered / "result.json").exists():
            return delivered
    finished = [path for path in runs_dir.glob("*/result.json") if stage_name(path.parent) == stage]
    return max(finished, key=lambda path: path.stat().st_mtime).parent if finished else None


def record_latest(stage: str, folder: Path) -> None:
    with suppress(OSError), atomic_write(_latest_record(folder.parent, stage)) as file:  # it may be read-only
        file.write(folder.name.encode())


def _latest_record(runs_dir: Path, stage: str) -> Path:
    return runs_dir / f".{stage}.latest"


def stage_name(folder: Path) -> str | None:
    found = FOLDER_NAME.fullmatch(folder.name)
    return found[1] if found else None


def name_run(run: Path, name: str) -> Path:
    """A name is a link beside the stage's folder, so it is a path wherever one is taken."""
    folder = find_run(run).resolve()
    if not (folder / "run.json").exists():
        raise UserError(f"{run} is not a stage's folder. `captionrl runs` lists them.")
    if not re.fullmatch(r"\w[\w.-]*", name) or stage_name(Path(name)) or name == "studies":
        raise UserError(f"'{name}' cannot name a run. Use letters, digits, dots and dashes, as in short-captions.")
    link = folder.with_name(name)
    if name in map(stage_name, folder.parent.iterdir()):
        raise UserError(f"'{name}' already stands for that recipe's latest run. Choose another name.")
    if link.exists() and link.resolve() != folder:
        raise UserError(f"There already is {link}. Choose another name, or remove that one.")
    link.unlink(missing_ok=True)
    link.symlink_to(folder.name, target_is_directory=True)
    return link
