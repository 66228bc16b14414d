"""Removing a folder, unless a running job needs it."""

import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from captionrl.runtime.in_use import claimed
from captionrl.runtime.progress import readable_size
from experiments.tables import table

IN_USE = "a running job needs it"


@dataclass
class Removable:
    path: Path
    kind: str
    bytes: int
    used_through: list[Path]  # the files that a job marks or locks while it needs the folder
    lock: Path | None = None  # which a job holds while it writes there
    spared: Sequence[str] = ()  # the names of files that stay
    kept_because: str = ""

    @contextmanager
    def claimed(self) -> Iterator[bool]:
        with ExitStack() as stack:
            try:
                if self.lock:
                    stack.enter_context(FileLock(self.lock, blocking=False))
            except OSError:  # also filelock's Timeout
                yield False
            else:
                yield stack.enter_context(claimed(self.used_through))

    def is_free(self) -> bool:
        with self.claimed() as free:
            return free

    def remove(self) -> None:
        """It is renamed first, so that no job finds half of it."""
        folder = self.path.resolve()
        names = [link for link in self.path.parent.iterdir() if link.is_symlink() and link.resolve() == folder]
        with self.claimed() as free:
            if not free:
                self.kept_because = IN_USE
                return
            hidden = self.path.rename(self.path.with_name(f".{uuid.uuid4().hex}.removed"))
            for name in self.spared:
                self.path.mkdir(exist_ok=True)
                (hidden / name).rename(self.path / name)
        for link in names:
            link.unlink()
        shutil.rmtree(hidden)


def describe_cleaning(found: Sequence[Removable], removed: bool) -> str:
    going = [each for each in found if not each.kept_because]
    lines = [f"Keeping {each.path}: {each.kept_because}." for each in found if each.kept_because]
    if not going:
        return "\n".join([*lines, "There is nothing to remove."])
    rows = [[each.kind, readable_size(each.bytes), str(each.path)] for each in going]
    total = readable_size(sum(each.bytes for each in going))
    outcome = f"Removed these, {total} in all." if removed else f"These take {total}. To remove them, add --yes."
    return "\n".join([*lines, table([["what", "size", "folder"], *rows], left=(0, 2)), outcome])
