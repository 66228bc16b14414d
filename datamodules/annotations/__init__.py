"""Reading captions from a file or a folder, in whichever format they come."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from captionrl.errors import UserError
from datamodules.annotations.entries import Annotations, Entry, count, first_few, quote
from datamodules.annotations.folders import is_among, read_file
from datamodules.annotations.given_splits import split_by_folder, split_by_lists, split_in_name
from datamodules.annotations.kinds import read_best_kind
from datamodules.records import ImageRecord
lazy from datamodules.shards.reading import read_shards  # they import this package's modules
lazy from datamodules.shards.samples import is_shard


def read_references(path: Path) -> list[ImageRecord]:
    """Every image that has a caption. Its file need not exist, and its split is empty where the data gives none."""
    with gc_paused():
        return records_of(read_annotations(path))


def records_of(annotations: Annotations) -> list[ImageRecord]:
    return [
        ImageRecord(entry.id, entry.source.parent / entry.name, entry.captions, entry.split)
        for entry in annotations.entries
    ]


def read_annotations(path: Path, predictions: Sequence[Path] = (), cache_dir: Path | None = None) -> Annotations:
    """The captions in a file or folder, with a unique id for each image. `predictions` are never read for them.

    With a `cache_dir`, the images inside shards are unpacked there.
    """
    if not path.exists():
        raise UserError(f"{path}: no such file or folder.")
    if is_among(path, predictions):
        raise UserError(f"{path} is named as both predictions and references. Name a file of references.")
    path = path.absolute()
    root = path if path.is_dir() else path.parent
    if path.is_dir():
        parts = read_best_kind(path, predictions, cache_dir)
    else:
        parts = [read_shards([path], root, cache_dir) if is_shard(path.name) else read_file(path)]
    for part in parts:
        _add_given_splits(part, root, is_alone=len(parts) == 1)
    entries = [entry for part in parts for entry in part.entries]
    notices = [notice for part in parts for notice in part.notices]
    if not any(entry.split for entry in entries):
        split_by_folder(entries, [entry.name for entry in entries])
    if uncaptioned := [entry.name for entry in entries if not entry.captions]:
        notices.append(f"Left out {count(len(uncaptioned), 'image')} with no caption: {first_few(uncaptioned)}.")
        entries = [entry for entry in entries if entry.captions]
    if not entries:
        raise UserError(f"{path}: every caption is empty.")
    _make_ids_unique(entries, root)
    files = [file for part in parts for file in part.files]
    return Annotations(parts[0].format, files, entries, notices, [file for part in parts for file in part.sources])


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pause the garbage collector. Reading COCO makes millions of objects without cycles, and scanning them is slow."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _add_given_splits(part: Annotations, root: Path, is_alone: bool) -> None:
    split = split_in_name(part.files[0], root) if part.files else ""
    if part.entries[0].split:
        train_entries = (entry for entry in part.entries if entry.split == "train")
        if not is_alone and split == "test" and (stray := next(train_entries, None)):
            raise UserError(
                f"{stray.source}: the file's name says test, but a column puts {quote(stray.name)} in the train split. "
                "Remove that column, or put all splits in one file."
            )
        return
    if split:
        for entry in part.entries:
            entry.split = split
    elif is_alone:
        split_by_lists(part, part.entries[0].source.parent)


def _make_ids_unique(entries: list[Entry], root: Path) -> None:
    """If ids repeat, as when each split numbers its own images, use names. If those repeat, use paths from `root`."""
    if len({str(entry.id) for entry in entries}) == len(entries):
        return
    repeats_names = len({entry.name for entry in entries}) < len(entries)
    folders = {source: source.parent.relative_to(root) for source in {entry.source for entry in entries}}
    seen: dict[str, Entry] = {}
    for entry in entries:
        entry.id = (folders[entry.source] / entry.name).as_posix() if repeats_names else entry.name
        first = seen.setdefault(entry.id, entry)
        if first is not entry:
            raise UserError(
                f"{entry.source}: {quote(entry.name)} is also in {first.source.name}. Keep it in one split."
            )
