"""Reads a shard from start to end, with only a few images in memory at a time."""

import gzip
import json
import os
import tarfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

lazy import pyarrow
lazy from pyarrow.parquet import ParquetFile
lazy from webdataset.tariterators import base_plus_ext, tar_file_iterator

from captionrl.errors import UserError
from captionrl.images.loading import is_image_name
from datamodules.annotations.columns import find_columns, image_column
from datamodules.annotations.entries import NotAnnotationsError, first_few, quote

SHARD_SUFFIXES = (".parquet", ".tar", ".tar.gz", ".tgz")
ROWS_AT_ONCE = 32
END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)
READ_BUFFER = 2**20  # without one, Arrow reads a row group's whole column

type KeepImage = Callable[[bytes], str]  # takes an image's bytes, and returns the name that stands for them


@dataclass(slots=True)
class Sample:
    name: str = ""  # the image's name or id, if the shard gives one
    file: str = ""  # what KeepImage returned, if the shard holds the image
    fields: dict[str, Any] = field(default_factory=dict)  # the captions, and all other plain values


def is_shard(name: str) -> bool:
    return name.lower().endswith(SHARD_SUFFIXES)


def read_samples(shard: Path, keep: KeepImage) -> list[Sample]:
    is_parquet = shard.suffix.lower() == ".parquet"
    if not find_spec(library := "pyarrow" if is_parquet else "webdataset"):
        raise UserError(f"{shard} needs {library}. Install it with: pip install {library}")
    errors = (
        (pyarrow.ArrowException, OSError) if is_parquet else (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile)
    )
    try:
        return list(_parquet_samples(shard, keep)) if is_parquet else _tar_samples(shard, keep)
    except errors as error:
        if isinstance(error, OSError) and error.errno:  # such as a full disk
            raise
        raise UserError(f"{shard} is damaged or incomplete ({str(error)[:200]}). Fetch it again.") from error


def _parquet_samples(shard: Path, keep: KeepImage) -> Iterator[Sample]:
    with ParquetFile(shard, buffer_size=READ_BUFFER, pre_buffer=False) as file:
        binary = [column.name for column in file.schema_arrow if _holds_bytes(column.type)]
        chosen = 0 if len(binary) == 1 else image_column(binary)
        if binary and chosen is None:
            raise UserError(
                f"{shard}: {first_few(binary)} could each hold the images. Rename the right one to 'image'."
            )
        others = [
            column.name
            for column in file.schema_arrow
            if column.name not in binary and not pyarrow.types.is_temporal(column.type)  # Python has no nanoseconds
        ]
        texts = [name for name in others if not pyarrow.types.is_nested(file.schema_arrow.field(name).type)]
        title = None if (index := image_column(texts)) is None else texts[index]
        images = binary[chosen or 0] if binary else None
        for batch in file.iter_batches(ROWS_AT_ONCE, columns=[*others, *filter(None, [images])], use_threads=False):
            for fields in batch.to_pylist():
                contents, path = _bytes_and_path(fields.pop(images, None))
                name = path if title is None or (path and not is_image_name(str(fields[title]))) else fields[title]
                yield Sample("" if name is None else str(name), keep(contents) if contents else "", fields)


def _holds_bytes(kind: Any) -> bool:
    """Bytes, Hugging Face's `{bytes, path}`, or a list of either."""
    types = pyarrow.types
    if types.is_list(kind) or types.is_large_list(kind):
        return _holds_bytes(kind.value_type)
    if types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return bool(types.is_binary(kind) or types.is_large_binary(kind) or types.is_binary_view(kind))


def _bytes_and_path(image: Any) -> tuple[bytes | None, str | None]:
    if isinstance(image, list):  # a model sees one image
        return _bytes_and_path(image[0] if image else None)
    return (image["bytes"], image.get("path")) if isinstance(image, dict) else (image, None)


def _tar_samples(shard: Path, keep: KeepImage) -> list[Sample]:
    """Files with the same name up to the first dot are one sample. They need not be next to each other."""
    samples: dict[str, Sample] = {}
    texts: dict[str, list[str]] = {}
    for member in _tar_members(shard):
        name, contents = member["fname"].removeprefix("./"), member["data"]
        key = base_plus_ext(name)[0]
        sample = samples.setdefault(key, Sample())
        if is_image_name(name):
            if sample.file:
                raise UserError(f"{shard}: {quote(sample.name)} and {quote(name)} are images of one sample. Keep one.")
            sample.name, sample.file = name, keep(contents)
            continue
        try:
            text = contents.decode("utf-8-sig")
            value = json.loads(text) if name.lower().endswith(".json") else None
        except (ValueError, RecursionError) as error:
            raise UserError(f"{shard}: cannot read {quote(name)} ({error}).") from error
        if value is None:
            texts.setdefault(key, []).extend(filter(str.strip, text.splitlines()))
        else:
            sample.fields |= value if isinstance(value, dict) else {"caption": value}
    for key, sample in samples.items():
        sample.fields = _with_captions(sample.fields, texts.get(key))
    if not any(sample.file for sample in samples.values()):
        raise NotAnnotationsError(f"{shard}: this archive holds no images.")
    return [sample for sample in samples.values() if sample.file]


def _tar_members(shard: Path) -> Iterator[dict[str, Any]]:
    """The library takes an archive that was cut between two files for a whole one, so its end is checked here."""
    is_compressed = shard.suffix.lower() != ".tar"
    with gzip.open(shard) if is_compressed else shard.open("rb") as stream:
        yield from tar_file_iterator(stream, select_files=_is_used)
        if is_compressed:
            stream.seek(0, os.SEEK_END)  # gzip raises if its own end is missing
        else:
            stream.seek(max(0, shard.stat().st_size - len(END_OF_ARCHIVE)))
            if stream.read() != END_OF_ARCHIVE:
                raise tarfile.ReadError("its end is missing")


def _is_used(name: str) -> bool:
    """Beside its image, a sample has `KEY.txt` or `KEY.jpg.txt`, and likewise JSON. `KEY.url.txt` is something else."""
    base = name.rpartition("/")[2].lower()
    if base.startswith(".") or name.startswith("__MACOSX"):  # macOS adds ._NAME
        return False
    stem, _, suffix = base.rpartition(".")
    return is_image_name(base) or (suffix in ("txt", "json") and ("." not in stem or is_image_name(stem)))


def _with_captions(fields: dict[str, Any], lines: list[str] | None) -> dict[str, Any]:
    """A text file's lines win over the JSON's captions, which as a rule repeat them."""
    if not lines:
        return fields
    return {title: value for title, value in fields.items() if not find_columns(["image", title])} | {"caption": lines}
