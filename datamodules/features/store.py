"""Image features on disk: append-only, checked for damage, and found by the digest of the image's bytes.

A damaged image counts as one that the store lacks, so whoever needs it extracts it again.
"""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from torch import Tensor

from captionrl.encoders import EncoderSpec
from captionrl.errors import UserError
from captionrl.formats import FORMAT_VERSIONS, check_format
from captionrl.runtime.files import value_digest, write_json
from captionrl.runtime.in_use import InUse
from captionrl.runtime.progress import notice
from datamodules.features.store_level import SUFFIXES, SUMMED, VALUE, StoredLevel
from datamodules.features.store_reader import LevelReader, damaged_in_use

__all__ = ["VALUE", "FeatureStore", "LevelReader"]


class FeatureStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._levels: dict[str, StoredLevel] = {}
        self._marks: dict[str, InUse] = {}

    @classmethod
    def for_encoder(cls, cache_dir: Path, spec: EncoderSpec) -> FeatureStore:
        name = "".join(letter if letter.isalnum() or letter in "._" else "-" for letter in spec.name)
        return cls(cache_dir / "features" / f"{name}-{value_digest(spec.identity())[:12]}")

    @property
    def encoder(self) -> EncoderSpec | None:
        """The encoder with its whole transform, as it was when it filled the store."""
        header = self._header()
        return EncoderSpec(**header["encoder"]) if header else None

    def width(self, level: str) -> int:
        return int(self._header()["widths"][level])

    def digests(self, level: str) -> set[str]:
        stored = self._level(level)
        return set(stored.rows) if stored else set()

    def lacking[T](self, level: str, by_digest: Mapping[str, T]) -> dict[str, T]:
        """The entries that the level does not hold, or holds damaged."""
        stored = self._level(level, by_digest)
        return {digest: entry for digest, entry in by_digest.items() if not stored or digest not in stored.rows}

    def reader(self, level: str, digests: Mapping[int, str]) -> LevelReader:
        """A reader for the images in `digests`, which maps each image's index to its digest."""
        stored = self._level(level, digests.values())
        if not stored or any(digest not in stored.rows for digest in digests.values()):
            raise damaged_in_use(self.folder)
        records = np.zeros(max(digests) + 1, SUMMED)
        records[list(digests)] = stored.records(digests.values())
        return LevelReader(stored.vectors, stored.width, records, stored.stamps[0])

    def append(self, encoder: EncoderSpec, images: Mapping[str, Mapping[str, Tensor]]) -> None:
        """Add each digest's (K, D) levels. Several processes may do this at once."""
        if not images:
            return
        try:
            lock = self._lock().acquire()
        except OSError as error:
            raise UserError(
                f"Features are missing or damaged in {self.folder}, which cannot be written ({error.strerror}). "
                "Set cache_dir to a folder that can."
            ) from error
        with lock:
            for level in dict.fromkeys(level for levels in images.values() for level in levels):
                width = next(levels[level].shape[1] for levels in images.values() if level in levels)
                stored = self._level_for_writing(encoder, level, width)
                if new := {digest: levels[level] for digest, levels in images.items() if digest not in stored.rows}:
                    stored.append(
                        {key: np.ascontiguousarray(vectors.cpu().numpy(), VALUE) for key, vectors in new.items()}
                    )
                self._mark_in_use(stored)

    def _level(self, level: str, wanted: Collection[str] | None = None) -> StoredLevel | None:
        """The level as it is on disk now. Checks the `wanted` images, or all if None, and drops damaged ones."""
        width = self._header().get("widths", {}).get(level)
        if width is None:
            return None
        stored = self._cached_level(level, width)
        if not (stored.is_current() or stored.load_if_intact()):
            try:
                with self._lock():
                    _load_or_repair(stored)
            except OSError:  # a read-only store cannot record a check, so each process checks only what it uses
                _report_damage(stored, stored.load_unchecked())
        self._mark_in_use(stored)
        _report_damage(stored, stored.check(stored.rows if wanted is None else wanted))
        return stored

    def _level_for_writing(self, encoder: EncoderSpec, level: str, width: int) -> StoredLevel:
        header = self._header()
        if not header:
            self._delete_levels()
            header = {"format": FORMAT_VERSIONS["feature store"], "encoder": asdict(encoder), "widths": {}}
        if header["widths"].get(level) != width:
            header["widths"][level] = width
            write_json(self.folder / "store.json", header | {"checksum": _checksum(header)})
        stored = self._cached_level(level, width)
        _load_or_repair(stored)
        return stored

    def _cached_level(self, level: str, width: int) -> StoredLevel:
        if level not in self._levels or self._levels[level].width != width:
            self._levels[level] = StoredLevel(self.folder, level, width)
        return self._levels[level]

    def _mark_in_use(self, stored: StoredLevel) -> None:
        if stored.vectors.name not in self._marks and stored.vectors.exists():
            self._marks[stored.vectors.name] = InUse(stored.vectors)

    def _delete_levels(self) -> None:
        """For a missing or damaged store.json: without it, we cannot know which transform made the vectors."""
        if files := [path for suffix in SUFFIXES for path in self.folder.glob(f"*.{suffix}")]:
            notice(f"{self.folder / 'store.json'} is damaged, so the store's features are extracted again.")
        for path in files:
            path.unlink()

    def _lock(self) -> FileLock:
        return FileLock(self.folder / "lock")

    def _header(self) -> dict[str, Any]:
        """Empty if store.json is missing or damaged."""
        with suppress(FileNotFoundError, ValueError, TypeError, KeyError, AttributeError):
            header: dict[str, Any] = json.loads((self.folder / "store.json").read_bytes())
            check_format("feature store", int(header["format"]), self.folder)
            EncoderSpec(**header["encoder"])
            widths_fit = all(isinstance(width, int) and width > 0 for width in header["widths"].values())
            if widths_fit and header.get("checksum") in (None, _checksum(header)):  # older stores have no checksum
                return header
        return {}


def _checksum(header: Mapping[str, Any]) -> str:
    """Covers only the encoder. A wrong width is detected anyway, because the vectors' checksums then fail."""
    return value_digest(header["encoder"])


def _load_or_repair(stored: StoredLevel) -> None:
    """Call it under the lock: while another process appends, the files also differ from their recorded stamps."""
    if not stored.load_if_intact():
        _report_damage(stored, stored.repair())


def _report_damage(stored: StoredLevel, damaged: int) -> None:
    if damaged:
        level = stored.vectors.with_suffix("")
        notice(f"{level} has damaged features. {damaged:,} of its entries must be extracted again.")
