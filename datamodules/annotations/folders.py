"""Which files in a data set's folder hold its captions."""

import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from captionrl.errors import UserError
from datamodules.annotations.entries import SPLIT_WORDS, Annotations, NotAnnotationsError, first_few, stem_of
from datamodules.annotations.given_splits import is_split_list, split_in_name, words_of
from datamodules.annotations.json_files import read_json
from datamodules.annotations.model_output import Author, author_of
from datamodules.annotations.sidecars import read_sidecars, sidecar_names
from datamodules.annotations.spreadsheets import SPREADSHEET_SUFFIXES, read_spreadsheet
from datamodules.annotations.tables import read_table
from datamodules.features.ready_features import feature_key, is_feature_table

type Tree = dict[str, list[str]]  # each folder's file names

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_SUFFIXES = (*_JSON_SUFFIXES, ".csv", ".tsv", ".txt", ".token")

# The files of published data sets come with others that also hold captions, so they are known by name. Best first.
_KARPATHY = re.compile(r"dataset_(coco|flickr8k|flickr30k)\.json")
_PUBLISHED_NAMES = (
    _KARPATHY,
    re.compile(r"(coco_karpathy|flickr30k)_(train|val|test)\.json"),
    re.compile(r"captions_(train|val)20\d\d\.json"),
    re.compile(r"flickr8k\.token\.txt|results_20130124\.token"),
    re.compile(r"metadata\.(jsonl|csv)"),
)
_IGNORED_NAME = re.compile(
    r"(readme|licen[cs]e|instances_|person_keypoints_|stuff_|panoptic_|image_info_|dataset_infos\.json|~\$).*"
)
_LIKELY_NAME = re.compile(r".*(caption|annotation|train|val|test).*")
_USUAL_WORDS = {"caption", "captions", "annotation", "annotations", "metadata", "references", *SPLIT_WORDS}


def read_file(path: Path, guess: bool = True) -> Annotations:
    if path.suffix.lower() == ".zip":
        raise UserError(f"{path}: .zip files are not read. Unpack it.")
    if path.suffix.lower() in SPREADSHEET_SUFFIXES:
        return read_spreadsheet(path, guess)
    if is_feature_table(path):
        raise NotAnnotationsError(f"{path}: this file holds features, not captions. Name it with features=.")
    return read_json(path, guess) if path.suffix.lower() in _JSON_SUFFIXES else read_table(path, guess)


def is_among(file: Path, others: Sequence[Path]) -> bool:
    return file.exists() and any(other.exists() and file.samefile(other) for other in others)


def read_folder(
    root: Path, tree: Tree, predictions: Sequence[Path] = (), suffixes: tuple[str, ...] = _SUFFIXES
) -> list[Annotations]:
    """One set of annotations, or one for each split."""
    candidates: list[Path] = []
    has_sidecars = False
    for folder, names in tree.items():
        sidecars = set(sidecar_names(names).values())
        has_sidecars |= bool(sidecars)
        texts = (name for name in names if name.lower().endswith(suffixes) and name not in sidecars)
        candidates += [Path(folder, name) for name in texts if not _IGNORED_NAME.fullmatch(name.lower())]
    candidates = [file for file in candidates if not is_among(file, predictions)]
    if published := _read_published(candidates, tree, root):
        return published

    errors: dict[Path, UserError] = {}
    tables, model_outputs = _read_shallowest(candidates, errors)
    if tables and all(
        author_of(part) is Author.PEOPLE and (_looks_like_references(part) or not has_sidecars) for part in tables
    ):
        return _with_skipped_notice(model_outputs, _one_data_set(tables, root), root)
    if has_sidecars:
        return _choose_sidecars_or_tables(read_sidecars(root, tree), tables, model_outputs, root)
    if not (tables or model_outputs):
        tables = _read_any(list(errors), {}, guess=True)
    elif unread := _rejected_candidates(tables, model_outputs, list(errors)):
        raise _ambiguous(root, [part.files[0] for part in tables + model_outputs] + unread)
    if tables or model_outputs:
        return _one_data_set(sorted(tables + model_outputs, key=lambda part: candidates.index(part.files[0])), root)
    if errors:
        raise errors[min(errors, key=lambda file: not _LIKELY_NAME.fullmatch(file.name.lower()))]
    raise NotAnnotationsError(f"{root}: found no captions here. Add a table with the columns 'image' and 'caption'.")


def _read_published(candidates: list[Path], tree: Tree, root: Path) -> list[Annotations]:
    for pattern in _PUBLISHED_NAMES:
        files = [file for file in candidates if pattern.fullmatch(file.name.lower())]
        if pattern is _KARPATHY and len(files) > 1:  # Karpathy's archive holds all three
            present = {name for names in tree.values() for name in names}
            files = [file for file in files if _first_image(file) in present] or files
        _require_one_file_per_split(files, root)
        try:
            parts = [read_file(file) for file in files]
        except NotAnnotationsError:
            if pattern is not _PUBLISHED_NAMES[-1]:  # only `metadata` is also a name for files without captions
                raise
            continue
        if parts and not any(author_of(part) in (Author.MODEL, Author.PROBABLY_MODEL) for part in parts):
            return parts
    return []


def _read_shallowest(files: list[Path], errors: dict[Path, UserError]) -> tuple[list[Annotations], list[Annotations]]:
    """Reads folder levels from the top, and stops after the first level that surely holds human captions.

    Returns the caption tables and, separately, the files that are probably a model's output.
    """
    tables: list[Annotations] = []
    model_outputs: list[Annotations] = []
    for _, level in groupby(sorted(files, key=lambda file: len(file.parts)), key=lambda file: len(file.parts)):
        # Once captions were found higher up, a broken file is skipped unless its name suggests captions.
        found = _read_any(list(level), errors, lenient=bool(tables or model_outputs))
        authors = [author_of(part) for part in found]
        series = {_series_key(part) for part, author in zip(found, authors, strict=True) if author is Author.PEOPLE}
        for part, author in zip(found, authors, strict=True):
            # `test.json` is not model output if it has the layout of a good `train.json`.
            if author is not Author.MODEL:
                is_result = author is Author.PROBABLY_MODEL and _series_key(part) not in series
                (model_outputs if is_result else tables).append(part)
        if series:
            break
    return tables, model_outputs


def _looks_like_references(part: Annotations) -> bool:
    """`captions_blip.csv` with one caption for each image may be a model's. `captions.csv` is taken to be the data."""
    has_more = any(entry.split or len(entry.captions) > 1 for entry in part.entries)
    return has_more or _USUAL_WORDS.issuperset(words_of(part.files[0].stem))


def _rejected_candidates(
    tables: list[Annotations], model_outputs: list[Annotations], rejected: list[Path]
) -> list[Path]:
    """Rejected files that may hold the real captions. A model's output must not silently be used instead of them."""
    words = ("caption", "annotation") if model_outputs else ("caption",)
    named = [file for file in rejected if any(word in file.name.lower() for word in words) and file.stat().st_size]
    images = {feature_key(entry.name) for part in tables + model_outputs for entry in part.entries}
    guessed = _read_any(rejected, {}, guess=True)
    return named + [part.files[0] for part in guessed if any(feature_key(e.name) in images for e in part.entries)]


def _choose_sidecars_or_tables(
    sidecars: Annotations, tables: list[Annotations], model_outputs: list[Annotations], root: Path
) -> list[Annotations]:
    """Prefers text files beside the images to model output. If they disagree with a table, the user must choose."""
    sidecar_captions = {stem_of(entry.name): entry.captions for entry in sidecars.entries if entry.captions}
    if tables and all(
        sidecar_captions.get(stem_of(entry.name)) == entry.captions for part in tables for entry in part.entries
    ):
        return _with_skipped_notice(model_outputs, _one_data_set(tables, root), root)
    if not tables and (not model_outputs or 2 * len(sidecars.sources) >= len(sidecars.entries)):
        return _with_skipped_notice(model_outputs, [sidecars], root)
    names = first_few([part.files[0].relative_to(root).as_posix() for part in tables + model_outputs])
    raise UserError(
        f"{root}: the captions could be in {names} or in the text files beside the images. "
        "Name the file if you mean it, or else move it out of this folder."
    )


def _with_skipped_notice(model_outputs: list[Annotations], parts: list[Annotations], root: Path) -> list[Annotations]:
    if model_outputs:
        names = first_few([part.files[0].relative_to(root).as_posix() for part in model_outputs])
        parts[0].notices.insert(0, f"Passed over what looks like a model's output: {names}.")
    return parts


def _read_any(
    files: list[Path], errors: dict[Path, UserError], guess: bool = False, lenient: bool = False
) -> list[Annotations]:
    """Reads the files that hold captions. A broken file that may be part of the data raises its error."""
    found, rejected = [], {}
    for file in files:
        try:
            if not is_split_list(file) and not is_feature_table(file):
                found.append(read_file(file, guess))
        except UserError as error:
            may_be_other = lenient or guess or file.suffix.lower() == ".txt"
            if not isinstance(error, NotAnnotationsError) and (
                _LIKELY_NAME.fullmatch(file.name.lower()) or not may_be_other
            ):
                raise
            rejected[file] = error
    siblings = {_without_split(part.files[0]) for part in found}
    for file, rejection in rejected.items():
        if _without_split(file) in siblings:  # `val.csv` beside a good `train.csv`
            raise rejection
    errors |= rejected
    return found


def _series_key(part: Annotations) -> tuple[object, ...]:
    """Equal for files that differ only in their split, such as `train.csv` and `val.csv` with the same columns."""
    return _without_split(part.files[0]), part.titles


def _without_split(file: Path) -> tuple[str, ...]:
    return tuple(word for word in words_of(file.name) if word not in SPLIT_WORDS)


def _one_data_set(parts: list[Annotations], root: Path) -> list[Annotations]:
    """Checks that the files belong together. Possible model output must match the others' layout and folder depth."""
    files = [part.files[0] for part in parts]
    _require_one_file_per_split(files, root)
    layouts = {(part.format, frozenset(part.titles), len(part.files[0].parts)) for part in parts}
    if len(layouts) > 1 and any(author_of(part) is not Author.PEOPLE for part in parts):
        raise _ambiguous(root, files)
    return parts


def _require_one_file_per_split(files: list[Path], root: Path) -> None:
    """Several files belong together when each has its own split, or each describes its own folder."""
    splits = {split_in_name(file, root) for file in files}
    has_own_split = "" not in splits and len(splits) == len(files)
    has_own_folder = len({file.parent for file in files}) == len(files)
    if len(files) > 1 and not has_own_split and not (has_own_folder and all(f.stem == "metadata" for f in files)):
        raise _ambiguous(root, files)


def _ambiguous(root: Path, files: list[Path]) -> UserError:
    names = first_few([file.relative_to(root).as_posix() for file in dict.fromkeys(files)])
    return UserError(f"{root}: more than one file could hold the captions: {names}. Name the one that you mean.")


def _first_image(karpathy_file: Path) -> str | None:
    with karpathy_file.open("rb") as file:
        match = re.search(rb'"filename":\s*"([^"]+)"', file.read(100_000))
    return match[1].decode(errors="replace") if match else None
