"""The files that a user's code reads in a stage. They are known only once it runs, so its folder keeps a record.

A folder whose record no longer matches is left alone, and the stage gets the next key in a chain.
"""

import json
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from captionrl.runtime.files import file_digest, value_digest
from captionrl.runtime.plugins.file_reads import Access, listening, stamp
from captionrl.runtime.plugins.importing import Plugin
from captionrl.runtime.plugins.parts import source_digest, source_file
from datamodules.prepared import PreparedData
from datamodules.sources.digests import content_digests
from experiments.config.plan import Stage
from experiments.training.folders import StageFolder
from experiments.training.stage_keys import users_parts

LARGE_FILE = 2**20  # bytes; a smaller file is read faster than its remembered digest
READS_FILES = "reads-*.jsonl"
WORKING_FOLDER = "."
# These stand in for a digest.
MISSING, CHANGED, WRITTEN = "missing", "changed while training", "written"

type Line = dict[str, Any]  # a "path", its "digest", and "from": the same path as seen from folders that may move


def read_record(folder: StageFolder) -> list[Line]:
    """One line for each file that any rank read and none wrote."""
    lines = []
    for file in sorted(folder.path.glob(READS_FILES)):
        for text in file.read_bytes().splitlines():
            with suppress(ValueError):  # a killed process may have written half of it
                lines.append(json.loads(text))
    written = {Path(line["path"]) for line in lines if line["digest"] == WRITTEN}
    read = {(line["path"], line["digest"]): line for line in lines}
    return [line for (path, _), line in sorted(read.items()) if not _is_within(Path(path), written)]


def contents_read(folder: StageFolder) -> list[tuple[str, str]]:
    """The names and digests in a record, which are the same wherever the project lies."""
    lines = [line for line in read_record(folder) if line["digest"] != MISSING]
    return sorted({(Path(line["path"]).name, line["digest"]) for line in lines})


def _is_within(path: Path, others: set[Path]) -> bool:
    return bool(others) and not others.isdisjoint([path, *path.parents])


class StageFiles:
    def __init__(self, stage: Stage, data: PreparedData) -> None:
        self.stage, self.data = stage, data

    def current_key(self, key: str) -> str:
        """The first key in the chain from `key` that has no folder yet, or whose record matches the files."""
        runs_dir = Path(self.stage.config.runs_dir).expanduser()
        while record := read_record(StageFolder.find(runs_dir, self.stage.name, key)):
            now = [self._digests_now(line) for line in record]
            if all(digests == [line["digest"]] for line, digests in zip(record, now, strict=True)):
                break
            key = value_digest([key, now])[:12]
        return key

    @cached_property
    def folders(self) -> dict[str, Path]:
        """The folders of the plug-ins of this stage and of those before it, by the digests of their code."""
        stages = [self.stage]
        for stage in stages:  # grows as inputs are found
            stages += [source for source in stage.inputs.values() if isinstance(source, Stage)]
        uses = {use for stage in stages for use in users_parts(stage)}
        return {source_digest(use): Path(str(source_file(use))).parent for use in sorted(uses)}

    def _digests_now(self, line: Line) -> list[str]:
        """An absolute path may be written in the code, or be made from the code's own place, which may have moved.

        So every file that it could now stand for must match.
        """
        folders = self.folders | {WORKING_FOLDER: Path.cwd()}
        places = [Path(line["path"]), *(folders[key] / path for key, path in line["from"].items() if key in folders)]
        return sorted({self.digest(place) for place in places} - {MISSING}) or [MISSING]

    def digest(self, path: Path) -> str:
        try:
            if path.stat().st_size < LARGE_FILE:
                return file_digest(path)
            return content_digests([path.absolute()], self.data.cache_dir)[0]
        except OSError:
            return MISSING

    @contextmanager
    def recording(self, folder: StageFolder, inputs: Sequence[StageFolder], rank: int) -> Iterator[None]:
        """Record what the user's code reads inside, what it read at import, and what the inputs read."""
        recorder = _Recorder(self, folder.path / f"reads-{rank}.jsonl")
        paths = {Path(str(source_file(use))) for use in users_parts(self.stage)}
        if rank == 0:
            known = read_record(folder)
            recorder.append([line for source in inputs for line in read_record(source) if line not in known])
        for path in sorted(paths):
            plugin = Plugin.unused(path)
            recorder.covered.update(plugin.sources)
            for access in plugin.reads:
                recorder.note(access)
        with listening(recorder.note):
            yield


class _Recorder:
    def __init__(self, files: StageFiles, path: Path) -> None:
        self.files, self.path, self.working_folder = files, path, Path.cwd()
        self.covered: set[Path] = set()  # by the key itself
        self.written: set[Path] = set()
        self.seen: dict[Path, tuple[object, str]] = {}  # each file's stamp and digest
        self.lock = threading.Lock()

    def note(self, access: Access) -> None:
        path = access.path
        with self.lock:
            if path in self.covered or _is_within(path, self.written):
                return
            if access.written:
                self.written.add(path)
                # Temporary files would fill the record. Another rank's reads, or an earlier start's, are not in `seen`.
                if any(each.is_relative_to(path) for each in self.seen) or path.exists():
                    self.append([self._line(access, WRITTEN)])
                return
            if path in self._images or self._is_cached(path):
                return
            now, (before, first_digest) = stamp(path), self.seen.get(path, (None, None))
            if first_digest is None:
                self.seen[path] = now, self.files.digest(path)
                self.append([self._line(access, self.seen[path][1])])
            elif now != before and first_digest != CHANGED:
                same = self.files.digest(path) == first_digest
                self.seen[path] = now, first_digest if same else CHANGED
                self.append([] if same else [self._line(access, CHANGED)])

    def append(self, lines: Sequence[Line]) -> None:
        if lines:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                file.writelines(f"\n{json.dumps(line)}" for line in lines)  # a new line first, after any half one

    def _line(self, access: Access, digest: str) -> Line:
        inside = access.path.is_relative_to(self.working_folder)
        if access.relative and inside:
            return {"path": str(access.path.relative_to(self.working_folder)), "digest": digest, "from": {}}
        folders = self.files.folders | ({WORKING_FOLDER: self.working_folder} if inside else {})
        seen_from = {key: os.path.relpath(access.path, folder) for key, folder in folders.items()}
        return {"path": str(access.path), "digest": digest, "from": seen_from}

    @cached_property
    def _images(self) -> set[Path]:
        """The data's fingerprint covers them."""
        return {image.path.absolute() for image in self.files.data.images}

    def _is_cached(self, path: Path) -> bool:
        """Our own derived files, which built-in code opens when a user's baseline calls it."""
        cache = self.files.data.cache_dir.absolute()
        return any(path.is_relative_to(cache / name) for name in ("features", "digests", "text"))
