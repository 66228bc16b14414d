"""From the samples of a data set's shards to its images and captions."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from captionrl.errors import UserError
from datamodules.annotations.columns import find_columns, image_column
from datamodules.annotations.entries import (
    Annotations,
    Collector,
    Entry,
    NotAnnotationsError,
    count,
    first_few,
    id_of,
    normal_name,
    quote,
)
from datamodules.annotations.given_splits import split_in_name
from datamodules.annotations.json_files import read_objects
from datamodules.annotations.json_layouts import Row
from datamodules.shards.samples import Sample
from datamodules.shards.unpacking import samples_of

NOTICES_SHOWN = 3


def read_shards(shards: Sequence[Path], root: Path, cache_dir: Path | None) -> Annotations:
    """Rows with the same name and the same image are one image, as when each row has one caption."""
    shards = _without_metadata(shards)
    splits = {shard: split_in_name(shard, root) for shard in shards}
    _require_one_folder_per_split(splits, root)
    entries: dict[tuple[str, str, str], Entry] = {}
    notices, has_split_files = [], len(set(splits.values())) > 1
    for shard, samples in zip(shards, samples_of(shards, cache_dir), strict=True):
        if not samples:
            continue
        part = _read_rows(shard, samples)
        notices += part.notices
        for entry in part.entries:
            if has_split_files and (splits[shard], entry.split) == ("test", "train"):
                raise UserError(f"{shard}: the file's name says test, but a column says train. Remove that column.")
            entry.split = entry.split or splits[shard]
            if (first := entries.setdefault((entry.split, entry.name, entry.packed), entry)) is not entry:
                first.captions += entry.captions
    if not entries:
        raise NotAnnotationsError(f"{shards[0]}: this file holds no captions.")
    _name_uniquely(list(entries.values()), root)
    if len(notices) > NOTICES_SHOWN:
        notices[NOTICES_SHOWN:] = [f"There are {count(len(notices) - NOTICES_SHOWN, 'more notice')} like these."]
    kind = "Parquet" if shards[0].suffix.lower() == ".parquet" else "WebDataset"
    return Annotations(kind, list(shards), list(entries.values()), notices, list(shards))


def _without_metadata(shards: Sequence[Path]) -> list[Path]:
    """img2dataset writes a table of each tar file's addresses beside it."""
    tables = {shard.with_suffix(".parquet") for shard in shards if shard.suffix == ".tar"}
    return [shard for shard in shards if shard not in tables]


def _require_one_folder_per_split(splits: dict[Path, str], root: Path) -> None:
    """A hub's data set may have a folder for each language or version, which must not be mixed."""
    folders: dict[str, Path] = {}
    for shard, split in splits.items():
        if (first := folders.setdefault(split, shard.parent)) != shard.parent:
            names = first_few([folder.relative_to(root).as_posix() for folder in (first, shard.parent)])
            raise UserError(f"{root}: more than one folder has shards: {names}. Name one, or put the shards together.")


def _read_rows(shard: Path, samples: list[Sample]) -> Annotations:
    """One entry for each row. Its number stands in for the image, so that the other readers' rules apply unchanged."""
    collector = Collector(shard, "row")
    if not any(sample.name or sample.file for sample in samples):
        raise NotAnnotationsError(f"{shard}: expected a column 'image', but found {quote(list(samples[0].fields))}.")
    titles = {title for sample in samples for title in sample.fields}
    names = {title for title in titles if image_column([title, "images"]) == 0}  # an id stays, as the image's alias
    captions = {title for title in titles if find_columns(["image", title])}
    if not captions:
        raise NotAnnotationsError(
            f"{shard}: expected a column 'caption' or .txt files, but found {quote(sorted(titles))}."
        )
    rows = []
    for number, sample in enumerate(samples, 1):
        if not (sample.name or sample.file):
            raise collector.error(number, "the image is missing.")
        fields = {title: value for title, value in sample.fields.items() if title not in names}
        rows.append(
            Row(number, {"image": number, **fields} | ({"caption": None} if captions.isdisjoint(fields) else {}))
        )
    part = read_objects(collector, rows, "")
    for entry, sample in zip(part.entries, samples, strict=True):
        entry.name, entry.packed = normal_name(sample.name), sample.file
    return part


def _name_uniquely(entries: Sequence[Entry], root: Path) -> None:
    """An image inside a shard that has no name of its own is named by its shard and row."""
    uses = Counter(entry.name for entry in entries)
    for entry in entries:
        if entry.packed and (not entry.name or uses[entry.name] > 1):
            entry.name = f"{entry.source.relative_to(root).as_posix()}/{entry.position}"
        entry.id = id_of(entry.name)
