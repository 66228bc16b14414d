"""Features that were extracted elsewhere: bottom-up TSV files, or one NumPy file for each image."""

import base64
import re
import unicodedata
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from captionrl.errors import UserError
from captionrl.images.loading import is_image_name
from captionrl.runtime.files import value_digest
from datamodules.cache_files import read_cached_json, stamp_of, write_cached_json
from datamodules.records import ImageRecord

ARRAY_SUFFIXES = (".npy", ".npz")
MAX_FEATURE_BYTES = 100 * 10**6  # for one image

_ARRAY_NAMES = ("features", "feat", "feats", "x")
# An id, the image's size, a count or base64, and base64. A header row may come first.
_TABLE_START = re.compile(rb"(?:.*\tfeatures\r?\n)?[^\t\n]+\t\d+\t\d+\t[^\t\n ]+\t(?:b')?[A-Za-z0-9+/]{20}")
_NUMBER = re.compile(r"(?:coco_(?:[a-z]+20\d\d_)?)?0*(\d+)")
_TOO_LARGE = f"over the limit of {MAX_FEATURE_BYTES // 10**6} MB for one image's features"


def read_features(records: Iterable[ImageRecord]) -> Iterator[tuple[ImageRecord, np.ndarray]]:
    """Each record with its (regions, D) float32 array, in the order that the files hold them."""
    by_file = defaultdict(list)
    for record in records:
        by_file[record.path].append(record)
    width = None
    for path, file_records in by_file.items():
        is_array = path.suffix.lower() in ARRAY_SUFFIXES
        arrays = (
            ((record, _read_array(path), str(path)) for record in file_records)
            if is_array
            else _read_table(path, file_records)
        )
        for record, array, location in arrays:
            regions = _as_regions(array, location)
            width = width or regions.shape[1]
            if regions.shape[1] != width:
                raise UserError(
                    f"{location}: these features have {regions.shape[1]} channels, but others have {width}."
                )
            yield record, regions


def feature_key(name: int | str) -> str:
    """What an image's id, its file and its features have in common: `42` for `COCO_val2014_000000000042.jpg`."""
    key = unicodedata.normalize("NFC", str(name)).lower().strip().rpartition("/")[2]
    if is_image_name(key):
        key = key.rpartition(".")[0]
    number = _NUMBER.fullmatch(key)
    return number[1] if number else key


def is_feature_table(path: Path) -> bool:
    if ".tsv" not in path.name.lower():  # COCO's training features come as `.tsv.0` and `.tsv.1`
        return False
    try:
        with path.open("rb") as file:
            return _TABLE_START.match(file.read(8192)) is not None
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}.") from error


def table_keys(path: Path, cache_dir: Path) -> list[str]:
    """The keys of the images in a table. They are cached, since COCO's tables are tens of gigabytes."""
    cached = cache_dir / "feature-tables" / f"{value_digest([str(path), stamp_of(path.stat())])}.cache"
    keys: list[str] | None = read_cached_json(cached)
    if keys is None:
        keys = [key for _, key, _ in _table_rows(path)]
        write_cached_json(cached, keys)
    return keys


def _table_rows(path: Path) -> Iterator[tuple[int, str, bytes]]:
    longest = MAX_FEATURE_BYTES * 4 // 3
    try:
        with path.open("rb", buffering=2**20) as file:
            for number, row in enumerate(iter(lambda: file.readline(longest), b""), 1):
                if len(row) == longest:
                    raise UserError(f"{path}, line {number}: the row is {_TOO_LARGE}.")
                if not row.isspace():
                    yield number, feature_key(row[:1000].partition(b"\t")[0].decode("utf-8-sig", "replace")), row
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}.") from error


def _read_table(path: Path, records: list[ImageRecord]) -> Iterator[tuple[ImageRecord, np.ndarray, str]]:
    wanted = {feature_key(record.id): record for record in records}
    for number, key, row in _table_rows(path):
        if key not in wanted:
            continue
        location = f"{path}, line {number}"
        try:
            # The six-column layout and LXMERT's ten-column one both end with these.
            *_, box_count, _boxes, encoded = row.rstrip().split(b"\t")
            if encoded.startswith(b"b'"):  # as the original script writes it under Python 3
                encoded = encoded[2:-1]
            array = np.frombuffer(base64.b64decode(encoded, validate=True), "<f4").reshape(int(box_count), -1)
        except ValueError as error:
            raise UserError(
                f"{location}: the row is cut short, or does not end in num_boxes, boxes, features."
            ) from error
        yield wanted.pop(key), array, location
        if not wanted:
            return
    raise UserError(f"{path}: there is no row for the image {next(iter(wanted.values())).id!r}.")


def _read_array(path: Path) -> np.ndarray:
    try:
        if path.stat().st_size > MAX_FEATURE_BYTES:
            raise UserError(f"{path}: the file is {_TOO_LARGE}.")
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            if sum(member.file_size for member in loaded.zip.infolist()) > MAX_FEATURE_BYTES:
                raise UserError(f"{path}: unpacked, the file is {_TOO_LARGE}.")
            names = [name for name in _ARRAY_NAMES if name in loaded.files][:1] or loaded.files
            if len(names) != 1:
                raise UserError(f"{path}: cannot tell which of {names} holds the features. Save them as 'features'.")
            return np.asarray(loaded[names[0]])
    except OSError as error:
        raise UserError(f"{path}: {error.strerror or error}.") from error
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path}: the file is damaged, or holds pickled objects, which are never loaded.") from error


def _as_regions(array: np.ndarray, location: str) -> np.ndarray:
    if array.ndim == 4 and len(array) == 1:  # a batch of one
        array = array[0]
    if array.dtype.kind not in "fiu" or not 1 <= array.ndim <= 3 or array.size == 0:
        found = f"{array.dtype} of shape {array.shape}"
        raise UserError(f"{location}: expected numbers of shape (D,), (regions, D) or (H, W, D), but found {found}.")
    if array.ndim == 3 and array.shape[0] > array.shape[1] == array.shape[2]:  # PyTorch's (D, H, W)
        array = array.transpose(1, 2, 0)
    regions = array.reshape(-1, array.shape[-1]).astype(np.float32, order="C")
    if not np.isfinite(regions).all():
        raise UserError(f"{location}: the features hold NaN or infinity.")
    return regions
