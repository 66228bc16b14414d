"""From the `data` setting to images with captions, files and splits."""

import functools
import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from captionrl.errors import UserError
from captionrl.runtime.files import value_digest
from datamodules.annotations import gc_paused, read_annotations
from datamodules.annotations.entries import Annotations, Entry, count, first_few
from datamodules.annotations.given_splits import split_by_folder
from datamodules.records import ALL, Dataset, ImageRecord
from datamodules.shards.samples import is_shard
from datamodules.shards.unpacking import unpacked_folder
from datamodules.sources.digests import content_digests
from datamodules.sources.downloads import ARCHIVES, fetch_dataset
from datamodules.sources.locating import locate_features, locate_images, search_roots
from datamodules.sources.splits import complete_splits, draw_splits, missing_splits

DEFAULT_CACHE_DIR = "~/.cache/captionrl"
DEFAULT_SCENE_COUNT = 1000
_EMPTY_FILE = hashlib.sha256().hexdigest()[:32]
MAX_MISSING_SHARE = 0.1  # of the training images; more suggests a wrong folder or an unfinished unpacking


@dataclass(slots=True)
class LocatedData:
    """The annotations and the files found for them. `check_missing_files` then decides whether too many are missing."""

    annotations: Annotations
    entries: list[Entry]  # those that a split uses
    paths: list[str | None]  # one for each of them
    notices: list[str]
    root: Path  # where the files were looked for
    ready_features: bool

    def found(self) -> list[Entry]:
        return [entry for entry, path in zip(self.entries, self.paths, strict=True) if path]

    def missing(self) -> list[Entry]:
        return [entry for entry, path in zip(self.entries, self.paths, strict=True) if not path]


def load_dataset(data: str, cache_dir: Path, features: Path | None = None, scored: str | None = None) -> Dataset:
    """Reads a public data set by name, fetching what it lacks, or the folder or annotation file at a path.

    `scored` is the split, where one is only to be scored. A test set then needs no training images, and "all" makes
    every image a test image.
    """
    path = fetch_dataset(data, cache_dir, with_images=features is None) if data in ARCHIVES else existing_path(data)
    with gc_paused():
        survey = survey_data(path, cache_dir, features)
        test_only = scored == ALL or (scored == "test" and all(entry.split == scored for entry in survey.entries))
        if test_only:
            for entry in survey.entries:
                entry.split = "test"
        notices, entries = survey.notices + check_missing_files(survey), survey.found()
        paths, given = [_path(file) for file in survey.paths if file], [entry.split for entry in entries]
        digests = content_digests(paths, cache_dir)
        contents = photo_ids(entries, paths, digests)
        if not test_only:
            notices += complete_splits(entries, contents)
        images = [ImageRecord(e.id, path, e.captions, e.split) for e, path in zip(entries, paths, strict=True)]
    names, files = [entry.name for entry in entries], survey.annotations.sources
    return Dataset(images, digests, contents, names, given, files, notices, survey.ready_features)


def possible_splits(path: Path, entries: list[Entry]) -> Iterator[list[str]]:
    """The splits that training would give the entries: by their names alone, and then as their files would change that.

    Files count where there are copies of a photo, missing images, or folders that are named for splits.
    """
    given = [entry.split for entry in entries]
    if not missing_splits(given):
        return
    yield draw_splits([entry.name for entry in entries], given, [entry.packed or entry.id for entry in entries])
    with suppress(UserError):
        if not any(entry.packed for entry in entries):
            dataset = load_dataset(str(path.absolute()), Path(DEFAULT_CACHE_DIR).expanduser())
            splits = {image.id: image.split for image in dataset.images}
            yield [splits.get(entry.id, "") for entry in entries]


def photo_ids(entries: list[Entry], paths: list[Path], digests: list[str]) -> list[str]:
    """Each photo's identifier: its file's digest, plus its id if the file is empty or is a table of features."""
    return [
        value_digest([digest, entry.id]) if digest == _EMPTY_FILE or ".tsv" in path.name.lower() else digest
        for entry, path, digest in zip(entries, paths, digests, strict=True)
    ]


def existing_path(data: str) -> Path:
    if not data or not os.path.exists(os.path.expanduser(data)):  # noqa: PTH110, PTH111  (pathlib's can raise)
        raise UserError(f"{data or 'data'}: no such file or folder, and not one of scenes, {', '.join(ARCHIVES)}.")
    return _absolute(Path(data))


def survey_data(path: Path, cache_dir: Path, features: Path | None = None) -> LocatedData:
    annotations = read_annotations(path, cache_dir=cache_dir if features is None else None)
    notices = list(annotations.notices)
    entries = [entry for entry in annotations.entries if entry.split] or annotations.entries
    if len(entries) < len(annotations.entries):
        unused = [entry.name for entry in annotations.entries if not entry.split]
        notices.append(f"Left out {count(len(unused), 'image')} that no split lists: {first_few(unused)}.")

    if features is not None:
        root = _absolute(features)
        if not root.exists():
            raise UserError(f"{features}: no such file or folder of features.")
        return LocatedData(annotations, entries, locate_features(entries, root, cache_dir), notices, root, True)
    roots = search_roots(path)
    if any(entry.packed for entry in entries):
        folders = {
            shard: unpacked_folder(shard, cache_dir).as_posix() for shard in annotations.files if is_shard(shard.name)
        }
        files = [f"{folders[entry.source]}/{entry.packed}" if entry.packed else None for entry in entries]
        return LocatedData(annotations, entries, files, notices, roots[0], False)
    for root in roots:
        for ready_features in (False, True):
            paths = locate_features(entries, root, cache_dir) if ready_features else locate_images(entries, root)
            if any(paths):
                if not entries[0].split:
                    split_by_folder(entries, [(file or "").removeprefix(root.as_posix()) for file in paths])
                return LocatedData(annotations, entries, paths, notices, root, ready_features)
    return LocatedData(annotations, entries, [None] * len(entries), notices, roots[-1], False)


def check_missing_files(survey: LocatedData) -> list[str]:
    """Returns a notice if a few training images are missing. Raises for any other gap, which would change results."""
    missing = survey.missing()
    if not missing:
        return []
    missing_kind = "features" if survey.ready_features else "file"
    held_out = [entry for entry in missing if entry.split in ("val", "test")]
    trainable = sum(entry.split in ("train", "") for entry in survey.entries)
    if len(missing) == len(survey.entries):
        fatal, kind, advice = missing, "image", "Put them in that folder or below it."
    elif held_out:
        fatal, kind, advice = held_out, "validation or test image", "Add them, or take them out of the annotations."
    elif len(missing) > max(1, MAX_MISSING_SHARE * trainable) or len(missing) == trainable:
        fatal, kind, advice = missing, "image", "Add them, or take them out of the annotations."
    else:
        return [
            f"Left out {count(len(missing), 'image')} with no {missing_kind}: {first_few([e.name for e in missing])}."
        ]
    names = first_few([entry.name for entry in fatal])
    raise UserError(f"{survey.root}: found no {missing_kind} for {count(len(fatal), kind)}: {names}. {advice}")


_folder_path = functools.lru_cache(maxsize=64)(Path)


def _path(file: str) -> Path:
    """Parses each folder once rather than for each of its images."""
    folder, _, name = file.rpartition("/")
    return _folder_path(folder + "/") / name


def _absolute(path: Path) -> Path:
    """Resolves the folders but not a file's own link: its images lie beside the link, not beside the target."""
    path = path.expanduser()
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name
