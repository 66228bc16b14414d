"""One level of a feature store: its files, and the check that finds damaged images in them.

`LEVEL.f16` holds the vectors. `LEVEL.index` lists the images, and `LEVEL.sums` lists them again with checksums.
`LEVEL.checked` records the sizes and times of these three files when they were last known to be undamaged. So the
vectors are checked again only if something other than a finished append has changed the files.
"""

import json
import os
import re
import uuid
import zlib
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path

import numpy as np

from captionrl.runtime.files import atomic_write, errors_with_path
from captionrl.runtime.progress import track
from datamodules.cache_files import stamp_of

VALUE = np.dtype("<f2")
RECORD = np.dtype([("digest", "S32"), ("start", "<i8"), ("count", "<i8")])  # start and count are in vectors
SUMMED = np.dtype([*RECORD.descr, ("vectors_crc", "<u4"), ("record_crc", "<u4")])
SUFFIXES = ("f16", "index", "sums", "checked")
QUIET_CHECK_BYTES = 10**9  # a smaller check shows no progress

_DIGEST = re.compile(rb"[0-9a-f]{32}")


class StoredLevel:
    """The caller holds the store's lock for `repair` and `append`."""

    def __init__(self, folder: Path, name: str, width: int) -> None:
        self.vectors, self.index, self.sums, self.checked = (folder / f"{name}.{suffix}" for suffix in SUFFIXES)
        self.width, self.vector_bytes = width, width * VALUE.itemsize
        self.stamps: list[str] = []  # of the files, when they were last read
        self.check_id = ""  # identifies the last repair, which may have removed records
        self.has_sums = True  # older stores have no checksums
        self._set_records(np.zeros(0, SUMMED))

    def records(self, digests: Iterable[str]) -> np.ndarray:
        return np.frombuffer(self.data, SUMMED)[[self.rows[digest] for digest in digests]]

    def is_current(self) -> bool:
        return self.stamps == self._stamps()

    def load_if_intact(self) -> bool:
        """Read the list of images, if the files are as the last writer left them. Only what is new is read."""
        stamps = self._stamps()
        try:
            check_id, width, saved_stamps = json.loads(self.checked.read_bytes())
        except OSError, ValueError, TypeError:
            return False
        if (width, saved_stamps) != (self.width, stamps):
            return False
        if check_id != self.check_id:  # a repair has rewritten the list
            self._set_records(np.zeros(0, SUMMED))
        self._extend(_read_records(self.sums, SUMMED, len(self.data)))
        self.stamps, self.check_id = stamps, check_id
        return True

    def load_unchecked(self) -> int:
        """Read the list of images, whose vectors `check` has yet to read. Returns how many records are damaged."""
        self.stamps = self._stamps()
        listed = _read_records(self.index, RECORD)  # first, since a writer adds to it last
        self.has_sums = self.sums.exists()
        if self.has_sums:
            records = _read_records(self.sums, SUMMED)
            intact = records["record_crc"] == _record_crcs(records)
        else:
            records = _with_checksum_fields(listed)
            intact = _in_sequence(records)
        self._set_records(records[intact])
        self.unchecked = set(self.rows)
        return max(len(listed), len(records)) - len(self.rows)

    def check(self, digests: Iterable[str]) -> int:
        """Read the vectors of those images that are unchecked, and drop the damaged ones. Returns their number."""
        chosen = sorted(self.unchecked.intersection(digests), key=self.rows.__getitem__)
        if not chosen:
            return 0
        records, before = np.frombuffer(self.data, SUMMED), len(self.rows)
        quiet = int(self.records(chosen)["count"].sum()) * self.vector_bytes < QUIET_CHECK_BYTES
        damaged = []
        for row in track([self.rows[digest] for digest in chosen], "Checking features", len(chosen), quiet):
            data = self._read(records[row])
            if data is None:
                damaged.append(row)
            elif self.has_sums:
                damaged += [row] if zlib.crc32(data) != records["vectors_crc"][row] else []
            elif _look_like_features(data, self.width):
                records["vectors_crc"][row] = zlib.crc32(data)
            else:  # also drop both neighbours: the damage may extend into them too slightly to be detected
                damaged += range(max(row - 1, 0), min(row + 2, len(records)))
        for digest in records["digest"][damaged].astype(str).tolist():
            self.rows.pop(digest, None)
        self.unchecked = self.unchecked.difference(chosen).intersection(self.rows)
        return before - len(self.rows)

    def repair(self) -> int:
        """Check every image, and write the lists again without the damaged ones. Returns their number."""
        damaged = self.load_unchecked() + self.check(self.rows)
        records = self.records(self.rows)
        records["record_crc"] = _record_crcs(records)
        for path, listed in ((self.sums, records), (self.index, _without_checksum_fields(records))):
            with atomic_write(path) as file:
                file.write(listed.tobytes())
        self._set_records(records)
        self.check_id = uuid.uuid4().hex
        self._save_stamps()
        return damaged

    def append(self, images: Mapping[str, np.ndarray]) -> None:
        """Records are written only after their vectors are on the disk, so a killed writer damages nothing."""
        added = np.zeros(len(images), SUMMED)
        added["digest"], added["count"] = list(images), [len(vectors) for vectors in images.values()]
        added["start"] = self.end + np.cumsum(added["count"]) - added["count"]
        added["vectors_crc"] = [zlib.crc32(vectors) for vectors in images.values()]
        added["record_crc"] = _record_crcs(added)
        _write_at(self.vectors, self.end * self.vector_bytes, images.values())
        _write_at(self.sums, len(self.data), [added])
        _write_at(self.index, len(self.data) // SUMMED.itemsize * RECORD.itemsize, [_without_checksum_fields(added)])
        self._extend(added)
        self._save_stamps()

    def _set_records(self, records: np.ndarray) -> None:
        self.data, self.rows, self.unchecked = bytearray(), dict[str, int](), set[str]()
        self.end, self.check_id = 0, ""  # `end` is the number of vectors, where the next append starts
        self._extend(records)

    def _extend(self, added: np.ndarray) -> None:
        if len(added):
            self.rows.update(zip(added["digest"].astype(str).tolist(), count(len(self.data) // SUMMED.itemsize)))
            self.data += added.tobytes()
            self.end = int(added["start"][-1] + added["count"][-1])

    def _read(self, record: np.void) -> bytes | None:
        """An image's vectors, if the file holds them all."""
        start, size = int(record["start"]) * self.vector_bytes, int(record["count"]) * self.vector_bytes
        if not self.vectors.exists() or self.vectors.stat().st_size < start + size:
            return None
        with self.vectors.open("rb") as file:
            file.seek(start)
            return file.read(size)

    def _stamps(self) -> list[str]:
        return [_fresh_stamp(path) for path in (self.vectors, self.index, self.sums)]

    def _save_stamps(self) -> None:
        self.stamps = self._stamps()
        with errors_with_path(self.checked):  # it need not be atomic: a half-written file only causes another check
            self.checked.write_text(json.dumps([self.check_id, self.width, self.stamps]))


def _fresh_stamp(path: Path) -> str:
    try:
        with path.open("rb", buffering=0) as file:  # NFS answers a plain `stat` from its cache
            return stamp_of(os.fstat(file.fileno()))
    except FileNotFoundError:
        return ""


def _read_records(path: Path, kind: np.dtype, offset: int = 0) -> np.ndarray:
    """A half-written last record is ignored."""
    return np.fromfile(path, kind, offset=offset) if path.exists() else np.zeros(0, kind)


def _with_checksum_fields(listed: np.ndarray) -> np.ndarray:
    records = np.zeros(len(listed), SUMMED)
    records[["digest", "start", "count"]] = listed
    return records


def _without_checksum_fields(records: np.ndarray) -> np.ndarray:
    return records[["digest", "start", "count"]].astype(RECORD)


def _record_crcs(records: np.ndarray) -> np.ndarray:
    """Each record's CRC, over all its fields before `record_crc`."""
    return np.array([zlib.crc32(row) for row in records.view(np.uint8).reshape(-1, SUMMED.itemsize)[:, :-4]], "<u4")


def _in_sequence(records: np.ndarray) -> np.ndarray:
    """Without checksums, a record is trusted if it is well formed and leaves no gap to its neighbours."""
    starts, ends = records["start"], records["start"] + records["count"]
    follows = starts == np.append(0, ends)[:-1]
    named = np.array([_DIGEST.fullmatch(digest) is not None for digest in records["digest"].tolist()], bool)
    return named & (starts >= 0) & (ends > starts) & follows & np.append(follows, True)[1:]


def _look_like_features(data: bytes, width: int) -> bool:
    """Without checksums, vectors are trusted if they are finite and none is all zeros."""
    magnitudes = np.frombuffer(data, "<u2").reshape(-1, width) & 0x7FFF  # as integers, which is many times faster
    largest = magnitudes.max(1)
    return bool(largest.min() > 0 and largest.max() < 0x7C00)  # 0x7C00 is float16's infinity


def _write_at(path: Path, offset: int, arrays: Iterable[np.ndarray]) -> None:
    with errors_with_path(path), path.open("ab") as file:
        file.truncate(offset)  # what lies beyond is damaged, or was left by a writer that did not finish
        file.writelines(array.tobytes() for array in arrays)
        file.flush()
        os.fsync(file.fileno())
