"""Image features on disk: memory-mapped, append-only, and found by the digest of the image's bytes.

Each level is two files. `LEVEL.f16` holds the vectors, and `LEVEL.index` one record per image. A record is written
only after its vectors are on the disk, so whatever the index lists is whole, however a writer ended.
"""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from captionrl.encoders import EncoderSpec
from captionrl.errors import UserError
from captionrl.features import Level
from captionrl.files import naming_failures, value_digest, write_json
from captionrl.formats import FORMAT_VERSIONS, check_format

RECORD = np.dtype([("digest", "S32"), ("start", "<i8"), ("count", "<i8")])  # start and count are in vectors
VALUE = np.dtype("<f2")


class FeatureStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._indexes: dict[str, _Index] = {}

    @classmethod
    def for_encoder(cls, cache_dir: Path, spec: EncoderSpec) -> FeatureStore:
        name = "".join(letter if letter.isalnum() or letter in "._" else "-" for letter in spec.name)
        return cls(cache_dir / "features" / f"{name}-{value_digest(asdict(spec.portable()))[:12]}")

    @property
    def encoder(self) -> EncoderSpec | None:
        """The encoder with its whole transform, as it was when it filled the store."""
        header = self._header()
        return EncoderSpec(**header["encoder"]) if header else None

    def width(self, level: str) -> int:
        return int(self._header()["widths"][level])

    def digests(self, level: str) -> set[str]:
        return set(self._index(level).rows)

    def lacking[T](self, level: str, by_digest: Mapping[str, T]) -> dict[str, T]:
        """The entries that the level does not hold."""
        rows = self._index(level).rows
        return {digest: entry for digest, entry in by_digest.items() if digest not in rows}

    def append(self, encoder: EncoderSpec, images: Mapping[str, Mapping[str, Tensor]]) -> None:
        """Add each digest's (K, D) levels. Several processes may do this at once."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / "lock"):
            for level in dict.fromkeys(level for levels in images.values() for level in levels):
                if new := {digest: levels[level] for digest, levels in self.lacking(level, images).items()}:
                    self._append_level(encoder, level, self._index(level), new)

    def _append_level(self, encoder: EncoderSpec, level: str, index: _Index, new: dict[str, Tensor]) -> None:
        vectors = torch.cat(list(new.values())).cpu().numpy().astype(VALUE, copy=False)
        header = self._header() or {
            "format": FORMAT_VERSIONS["feature store"],
            "encoder": asdict(encoder),
            "widths": {},
        }
        if level not in header["widths"]:
            header["widths"][level] = vectors.shape[1]
            write_json(self.folder / "store.json", header)
        end = index.end
        added = np.zeros(len(new), RECORD)
        added["digest"], added["count"] = list(new), [len(image) for image in new.values()]
        added["start"] = end + np.cumsum(added["count"]) - added["count"]
        self._require_size(self.folder / f"{level}.f16", end * vectors[0].nbytes)
        _write_at(self.folder / f"{level}.f16", end * vectors[0].nbytes, vectors)
        _write_at(self.folder / f"{level}.index", len(index.data), added)

    def reader(self, level: str, digests: Mapping[int, str]) -> LevelReader:
        """A reader of the images that `digests` numbers."""
        index, path, width = self._index(level), self.folder / f"{level}.f16", self.width(level)
        self._require_size(path, index.end * width * VALUE.itemsize)
        chosen = np.zeros(max(digests) + 1, RECORD)
        chosen[list(digests)] = index.records([index.rows[digest] for digest in digests.values()])
        return LevelReader(path, (index.end, width), chosen["start"].copy(), chosen["count"].copy())

    def _require_size(self, path: Path, size: int) -> None:
        if size and (not path.exists() or path.stat().st_size < size):
            raise UserError(f"{path} is shorter than its index says. Delete {self.folder} to extract it again.")

    def _header(self) -> dict[str, Any]:
        path = self.folder / "store.json"
        if not path.exists():
            return {}
        header: dict[str, Any] = json.loads(path.read_bytes())
        check_format("feature store", header.get("format"), self.folder)
        return header

    def _index(self, level: str) -> _Index:
        """Up to date. Of the file, only what was added since the last look is read."""
        path = self.folder / f"{level}.index"
        if level not in self._header().get("widths", {}) or not path.exists():
            return _Index()
        index = self._indexes.setdefault(level, _Index())
        with path.open("rb") as file:
            last = index.data[-RECORD.itemsize :]
            file.seek(len(index.data) - len(last))
            if file.read(len(last)) != last:  # the store was deleted and begun again
                index = self._indexes[level] = _Index()
                file.seek(0)
            index.extend(file.read())
        return index


class _Index:
    def __init__(self) -> None:
        self.data, self.rows = bytearray(), dict[str, int]()
        self.end = 0  # of the vectors

    def extend(self, data: bytes) -> None:
        added = np.frombuffer(data, RECORD, count=len(data) // RECORD.itemsize)  # a torn last record does not count
        if len(added):
            self.rows.update(zip(added["digest"].astype(str).tolist(), count(len(self.data) // RECORD.itemsize)))
            self.data += added.tobytes()
            self.end = int(added["start"][-1] + added["count"][-1])

    def records(self, rows: list[int]) -> np.ndarray:
        return np.frombuffer(self.data, RECORD)[rows]


class LevelReader:
    """One level of a list of images. It pickles as a path, so that loader workers can be spawned."""

    def __init__(self, path: Path, shape: tuple[int, int], starts: np.ndarray, counts: np.ndarray) -> None:
        self.path, self.shape, self.starts, self.counts = path, shape, starts, counts

    def read(self, images: Sequence[int]) -> Level:
        # Mapped anew for each batch: pages of a lasting map would count against a job's memory until it ends.
        vectors = torch.from_numpy(np.memmap(self.path, VALUE, "c", shape=self.shape))
        return Level.stack([vectors[self.starts[i] : self.starts[i] + self.counts[i]] for i in images])


def _write_at(path: Path, offset: int, array: np.ndarray) -> None:
    with naming_failures(path), path.open("ab") as file:
        file.truncate(offset)  # what lies beyond was left by a writer that did not finish
        file.write(array.tobytes())
        file.flush()
        os.fsync(file.fileno())
