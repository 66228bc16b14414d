"""Matching the names in annotations to image files or ready features."""

import os
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from captionrl.errors import UserError
from captionrl.images.loading import is_image_name
from datamodules.annotations.entries import Entry, quote, stem_of
from datamodules.annotations.given_splits import split_in_name, words_of
from datamodules.annotations.model_output import walk_data
from datamodules.features.ready_features import ARRAY_SUFFIXES, feature_key, is_feature_table, table_keys

# A folder with such a name keeps its images in a sibling folder, as COCO's `annotations` and `Flickr8k_text` do.
_ANNOTATION_FOLDERS = frozenset(
    ("annotation", "annotations", "caption", "captions", "karpathy", "labels", "metadata", "text")
)

type Index = dict[str, list[str]]  # the files that a key could mean


def search_roots(data: Path) -> list[Path]:
    root = data if data.is_dir() else data.parent
    return [root, root.parent] if _ANNOTATION_FOLDERS.intersection(words_of(root.name)) else [root]


def locate_images(entries: list[Entry], root: Path) -> list[str | None]:
    """Each entry's image file, or None.

    A name is a path relative to its annotation file or to `root`. If none of a folder's images is there, we assume
    that they have moved, and search everywhere below `root`. If only some are missing, we do not search: a file of
    the same name elsewhere could be a different image.
    """
    groups = defaultdict(list)
    for position, entry in enumerate(entries):
        groups[entry.source, entry.name[: entry.name.rfind("/") + 1]].append(position)
    paths: list[str | None] = [None] * len(entries)
    listings: dict[str, dict[str, str]] = {}
    moved = []
    for (source, prefix), positions in groups.items():
        for base in (source.parent, root, source.parent.parent if prefix else root):
            folder = posixpath.normpath(posixpath.join(base.as_posix(), prefix))
            if folder not in listings:
                listings[folder] = _listing(folder)
            for position in positions:
                name = entries[position].name[len(prefix) :]
                paths[position] = listings[folder].get(name) or listings[folder].get(_normalised(name))
            if any(paths[position] for position in positions):
                break
        else:
            moved += positions
    if moved:
        index = _index((path for path in _files(root) if is_image_name(path)), by_name=True)
        taken = set(paths)
        for position in moved:
            entry = entries[position]
            paths[position] = _choose(entry, [path for path in _moved_images(entry, index) if path not in taken], root)
    _require_distinct(entries, paths)
    return paths


def locate_features(entries: list[Entry], where: Path, cache_dir: Path) -> list[str | None]:
    """The file in or below `where` that holds each entry's features, or None."""
    files = list(_files(where)) if where.is_dir() else [where.as_posix()]
    index = _index((path for path in files if path.lower().endswith(ARRAY_SUFFIXES)), by_name=False)
    tables = [path for path in files if ".tsv" in path.lower() and is_feature_table(Path(path))]
    for table in tables:
        for key in dict.fromkeys(table_keys(Path(table), cache_dir)):
            index.setdefault(key, []).append(table)
    if _features_use_names(entries, index, where):
        for entry in entries:
            entry.id = entry.name  # the id is all that `read_features` has to find a table's row with
    advice = "Name the right folder or file with features=."
    paths = [_choose(entry, _look_up(index, entry, feature_key(entry.id)), where, advice) for entry in entries]
    # A table's rows are told apart by key, and an array file has only one.
    _require_distinct(
        entries, [path and f"{path} ({feature_key(e.id)})" for e, path in zip(entries, paths, strict=True)]
    )
    return paths


def _normalised(name: str) -> str:
    """Windows and macOS take names to be the same whatever their case, and however their accents are encoded."""
    return unicodedata.normalize("NFC", name).lower()


def _listing(folder: str) -> dict[str, str]:
    try:
        with os.scandir(folder) as children:
            paths = {child.name: f"{folder}/{child.name}" for child in children if child.is_file()}
    except OSError, ValueError:
        return {}
    return {_normalised(name): path for name, path in sorted(paths.items())} | paths


def _files(root: Path) -> Iterator[str]:
    for folder, names in walk_data(root):
        prefix = Path(folder).as_posix()
        yield from (f"{prefix}/{name}" for name in names)


def _index(paths: Iterable[str], by_name: bool) -> Index:
    index: Index = {}
    for path in paths:
        folder, name = _last_two(path)
        key = feature_key(stem_of(name))
        for alias in {key, _normalised(name)} if by_name else {key}:
            index.setdefault(alias, []).append(path)
            index.setdefault(f"{folder}/{alias}", []).append(path)  # thousands of folders may each hold a `1.jpg`
    return index


def _last_two(path: str) -> tuple[str, str]:
    folders, _, name = path.rpartition("/")
    return _normalised(folders.rpartition("/")[2]), name


def _look_up(index: Index, entry: Entry, key: str) -> list[str]:
    return index.get(f"{_last_two(entry.name)[0]}/{key}") or index.get(key, [])


def _moved_images(entry: Entry, index: Index) -> list[str]:
    """The files with the entry's name. The stem is enough if it has no suffix, or for COCO (renamed in 2017)."""
    if paths := _look_up(index, entry, _normalised(entry.name.rpartition("/")[2])):
        return paths
    key = feature_key(entry.name)
    is_coco = key == str(entry.id) and len(stem_of(entry.name)) >= 12
    return _look_up(index, entry, key) if is_coco or not is_image_name(entry.name) else []


def _features_use_names(entries: list[Entry], index: Index, where: Path) -> bool:
    """Whether features carry the images' names rather than their ids, in data where the two differ."""
    numbered = (entry for entry in entries if isinstance(entry.id, int))
    keys = [(str(entry.id), key) for entry in numbered if (key := feature_key(entry.name)) != str(entry.id)]
    by_id, by_name = (sum(pair[side] in index for pair in keys) for side in (0, 1))
    if by_id == by_name > 0:
        raise UserError(f"{where}: the features' names fit both the images' ids and their file names, which differ.")
    return by_name > by_id


def _choose(entry: Entry, paths: list[str], root: Path, advice: str = "Put its folder in its name.") -> str | None:
    if len(paths) > 1:
        tail = _normalised(f"/{entry.name.rpartition('/')[0]}/")
        paths = [path for path in paths if _normalised(path.rpartition("/")[0] + "/").endswith(tail)] or paths
    if len(paths) > 1 and entry.split:
        paths = [path for path in paths if split_in_name(Path(path).parent, root) == entry.split] or paths
    if len(paths) > 1:
        # Kaggle's archives repeat a folder inside itself.
        outer, *deeper = sorted(paths, key=lambda path: path.count("/"))
        folder = outer.rpartition("/")[0] + "/"
        if not all(path.startswith(folder) and "/" in path[len(folder) :] for path in deeper):
            raise UserError(f"{entry.source}: {quote(entry.name)} could be {outer} or {deeper[0]}. {advice}")
        return outer
    return paths[0] if paths else None


def _require_distinct(entries: list[Entry], paths: list[str | None]) -> None:
    owners: dict[str, Entry] = {}
    for entry, path in zip(entries, paths, strict=True):
        if path and owners.setdefault(path, entry) is not entry:
            names = f"{quote(str(owners[path].id))} and {quote(str(entry.id))}"
            raise UserError(f"{entry.source}: {names} both lead to {path}. Give each image one name and one file.")
