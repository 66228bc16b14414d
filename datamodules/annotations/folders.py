"""Which files in a data set's folder hold its captions."""

import re
from itertools import groupby
from pathlib import Path

from captionrl.errors import UserError
from captionrl.images import walk
from datamodules.annotations.entries import SPLIT_WORDS, Annotations, NotAnnotationsError, first_few
from datamodules.annotations.given_splits import is_split_list, split_in_name, words_of
from datamodules.annotations.json_files import read_json
from datamodules.annotations.sidecars import read_sidecars, sidecar_names
from datamodules.annotations.tables import read_table
from datamodules.ready_features import is_feature_table

SEARCH_DEPTH = 4
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_SUFFIXES = (*_JSON_SUFFIXES, ".csv", ".tsv", ".txt", ".token")

# The files of published data sets come with others that also hold captions, so they are known by name. Best first.
_KARPATHY = re.compile(r"dataset_(coco|flickr8k|flickr30k)\.json")
_KNOWN = (
    _KARPATHY,
    re.compile(r"(coco_karpathy|flickr30k)_(train|val|test)\.json"),
    re.compile(r"captions_(train|val)20\d\d\.json"),
    re.compile(r"flickr8k\.token\.txt|results_20130124\.token"),
    re.compile(r"metadata\.(jsonl|csv)"),
)
_NEVER = re.compile(r"(readme|licen[cs]e|instances_|person_keypoints_|stuff_|panoptic_|image_info_|~\$).*")
_LIKELY = re.compile(r".*(caption|annotation|train|val|test).*")


def read_file(path: Path) -> Annotations:
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet", ".zip"):
        raise UserError(f"{path}: {path.suffix} files are not read. Unpack it, or save it as CSV or JSON Lines.")
    if is_feature_table(path):
        raise NotAnnotationsError(f"{path}: this file holds features, not captions. Name it with features=.")
    return read_json(path) if path.suffix.lower() in _JSON_SUFFIXES else read_table(path)


def read_folder(root: Path) -> list[Annotations]:
    """One set of annotations, or one for each split."""
    tree = dict(walk(root, SEARCH_DEPTH))
    candidates: list[Path] = []
    has_sidecars = False
    for folder, names in tree.items():
        sidecars = set(sidecar_names(names).values())
        has_sidecars |= bool(sidecars)
        texts = (name for name in names if name.lower().endswith(_SUFFIXES) and name not in sidecars)
        candidates += [Path(folder, name) for name in texts if not _NEVER.fullmatch(name.lower())]

    for pattern in _KNOWN:
        files = [file for file in candidates if pattern.fullmatch(file.name.lower())]
        if pattern is _KARPATHY and len(files) > 1:  # Karpathy's archive holds all three
            present = {name for names in tree.values() for name in names}
            files = [file for file in files if _first_image(file) in present] or files
        if files:
            _require_one_data_set(files, root)
            try:
                return [read_file(file) for file in files]
            except NotAnnotationsError:
                if pattern is not _KNOWN[-1]:  # only `metadata` is also a name for files without captions
                    raise

    refusals: list[UserError] = []
    for _, level in groupby(sorted(candidates, key=lambda file: len(file.parts)), key=lambda file: len(file.parts)):
        found = _read_any(list(level), refusals)
        if found:
            _require_one_data_set([part.files[0] for part in found], root)
            return found
    if has_sidecars:
        return [read_sidecars(root, tree)]
    if refusals:
        raise refusals[0]
    raise UserError(f"{root}: found no captions here. Add a table with the columns 'image' and 'caption'.")


def _read_any(files: list[Path], refusals: list[UserError]) -> list[Annotations]:
    """Reads the files that hold captions. A faulty one that may be part of the data is never passed over."""
    found, refused = [], {}
    for file in files:
        try:
            if not is_split_list(file) and not is_feature_table(file):
                found.append(read_file(file))
        except UserError as error:
            may_be_notes = file.suffix.lower() == ".txt" and not _LIKELY.fullmatch(file.name.lower())
            if not isinstance(error, NotAnnotationsError) and not may_be_notes:
                raise
            refused[file] = error
    siblings = {_without_split(part.files[0]) for part in found}
    for file, refusal in refused.items():
        if _without_split(file) in siblings:  # `val.csv` beside a good `train.csv`
            raise refusal
        refusals.insert(0 if _LIKELY.fullmatch(file.name.lower()) else len(refusals), refusal)
    return found


def _without_split(file: Path) -> tuple[str, ...]:
    return tuple(word for word in words_of(file.name) if word not in SPLIT_WORDS)


def _require_one_data_set(files: list[Path], root: Path) -> None:
    """Several files belong together when each has its own split, or each describes its own folder."""
    splits = {split_in_name(file, root) for file in files}
    has_own_split = "" not in splits and len(splits) == len(files)
    has_own_folder = len({file.parent for file in files}) == len(files)
    if len(files) > 1 and not has_own_split and not (has_own_folder and all(f.stem == "metadata" for f in files)):
        names = first_few([file.relative_to(root).as_posix() for file in files])
        raise UserError(f"{root}: more than one file could hold the captions: {names}. Name the one that you mean.")


def _first_image(karpathy_file: Path) -> str | None:
    with karpathy_file.open("rb") as file:
        match = re.search(rb'"filename":\s*"([^"]+)"', file.read(100_000))
    return match[1].decode(errors="replace") if match else None
