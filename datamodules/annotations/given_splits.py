"""Splits that the data gives outside its annotation rows: in file names, in lists of images, and in folders."""

import re
from collections.abc import Sequence
from pathlib import Path

from captionrl.errors import UserError
from captionrl.images.loading import is_image_name
from datamodules.annotations.entries import SPLIT_WORDS, Annotations, Entry, normal_name, quote, read_text
from datamodules.features.ready_features import feature_key

_SPLIT_LIST = re.compile(rf"(?:flickr_?\d+k[._])?({'|'.join(SPLIT_WORDS)})_?(?:images|list|ids)?\.txt", re.IGNORECASE)


def words_of(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)]


def split_in_name(file: Path, root: Path) -> str:
    """The split of `captions_val2017.json` or `train/metadata.csv`. Folders above `root` are ignored."""
    for part in reversed(file.relative_to(root).parts):
        splits = {SPLIT_WORDS[word] for word in words_of(part) if word in SPLIT_WORDS}
        if splits:
            return splits.pop() if len(splits) == 1 else ""
    return ""


def split_by_folder(entries: Sequence[Entry], paths: Sequence[str]) -> None:
    """Takes the splits from folders named train, val and test. Images outside those folders are training images.

    COCO's `val2014` does not count: most of it is training data in Karpathy's split.
    """
    folders = [path.rpartition("/")[0] for path in paths]
    splits = {
        folder: next(
            (SPLIT_WORDS[part] for part in reversed(folder.lower().split("/")) if part in SPLIT_WORDS), "train"
        )
        for folder in set(folders)
    }
    if len(set(splits.values())) > 1:
        for entry, folder in zip(entries, folders, strict=True):
            entry.split = splits[folder]


def is_split_list(file: Path) -> bool:
    """Whether it is named like `Flickr_8k.devImages.txt` or `train.txt`, and holds names without captions."""
    if not _SPLIT_LIST.fullmatch(file.name):
        return False
    last = read_text(file).strip().rpartition("\n")[2]
    return not re.search(r"[\t,;|#]", last) and (is_image_name(last) or " " not in last)


def split_by_lists(annotations: Annotations, folder: Path) -> None:
    """Applies the lists of images in `folder`. An image in none of them keeps its empty split."""
    lists = [file for file in sorted(folder.glob("*.[tT][xX][tT]")) if is_split_list(file)]
    by_key: dict[str, list[Entry]] = {}
    for entry in annotations.entries if lists else ():
        by_key.setdefault(feature_key(entry.name), []).append(entry)
    for file in lists:
        if feature_key(file.stem) not in by_key:  # else it is the caption of `train.jpg`
            _apply_list(file, annotations, by_key)
    splits = {entry.split for entry in annotations.entries}
    if splits != {""} and "train" not in splits:  # only held-out images are listed
        for entry in annotations.entries:
            entry.split = entry.split or "train"


def _apply_list(file: Path, annotations: Annotations, by_key: dict[str, list[Entry]]) -> None:
    split = split_in_name(file, file.parent)
    annotations.files.append(file)
    annotations.sources.append(file)
    for number, line in enumerate(read_text(file).split("\n"), 1):
        name = normal_name(line)
        if not name or name.startswith("#"):
            continue
        location = f"{file}, line {number}"
        entry = _listed_entry(name, by_key.get(feature_key(name), []), location)
        if entry is None:  # it is reported with the other images that have no caption
            annotations.entries.append(Entry(name, name, [], split, file, number))
        elif entry.split in ("", split):
            entry.split = split
        else:
            raise UserError(f"{location}: {quote(name)} is also in the {entry.split} split.")


def _listed_entry(name: str, matches: list[Entry], location: str) -> Entry | None:
    if len(matches) > 1:
        exact = [entry for entry in matches if entry.name.lower() == name.lower()]
        if len(exact) != 1:
            raise UserError(f"{location}: {quote(name)} could be {quote(matches[0].name)} or {quote(matches[1].name)}.")
        return exact[0]
    return matches[0] if matches else None
