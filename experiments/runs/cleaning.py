"""What `captionrl clean` removes: it first finds what stays, and then all that nothing of that needs."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from captionrl.encoders import READY
from captionrl.errors import UserError
from captionrl.runtime.files import file_digest
from captionrl.runtime.settings import require_range
from datamodules.features.store import FeatureStore
from datamodules.shards.unpacking import IN_USE_FILE, SOURCE_FILE, UNPACKED, unpacked_folder
from datamodules.sources.dataset import DEFAULT_CACHE_DIR
from experiments.ablation.record import RECORD_FILE, StudyRecord
from experiments.runs.finding import RUNS_DIR, find_run
from experiments.runs.listing import Listed, folder_size, list_runs
from experiments.runs.removal import IN_USE, Removable
from experiments.training.folders import StageFolder, stage_lock
from experiments.training.stage_files import READS_FILES

SECONDS_PER_DAY = 86_400


@dataclass
class CleanKeys:
    runs_dir: str | None = None  # by default that of the named runs, or else ./runs
    cache_dir: str | None = None  # by default, the caches that the runs used
    older_than: float | None = None  # in days; finished runs of that age go too

    def __post_init__(self) -> None:
        require_range(self, "older_than", low=0)


@dataclass
class _Stage:
    listed: Listed
    folder: StageFolder
    key: str
    inputs: list[str] = field(default_factory=list)  # stages' keys, and digests of checkpoints that the user named
    config: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, listed: Listed) -> _Stage:
        stage = cls(listed, StageFolder(Path(listed.dir)), listed.dir.rpartition("-")[2])
        with suppress(UserError, FileNotFoundError, KeyError):
            origin = stage.folder.origin() or {}
            stage.key, stage.inputs, stage.config = origin["key"], [*origin["inputs"].values()], stage.folder.config()
        return stage

    def removable(self) -> Removable:
        path, lock = self.folder.path, Path(stage_lock(self.folder.path.parent, self.key).lock_file)
        # Later runs' keys follow from what this one read, so without that record they would train again.
        records = [file.name for file in path.glob(READS_FILES)]
        return Removable(path, f"{self.listed.state} run", self.listed.bytes, [self.folder.model], lock, records)


def find_removable(named: Sequence[Path], keys: CleanKeys) -> list[Removable]:
    """With `named` runs or studies, only those. Else stopped runs, any old ones, and the caches that no run needs."""
    if named and keys.older_than is not None:
        raise UserError("Name runs or give older_than, but not both: a run that you name goes whatever its age.")
    runs_dir = Path(keys.runs_dir or RUNS_DIR).expanduser()
    chosen = {find_run(path, runs_dir).resolve() for path in named}
    if chosen and not keys.runs_dir:
        runs_dir = min(path.parent.parent if (path / RECORD_FILE).exists() else path.parent for path in chosen)
    stages = [_Stage.of(listed) for listed in list_runs(runs_dir)]
    studies = [record.parent.resolve() for record in sorted(runs_dir.glob(f"studies/*/{RECORD_FILE}"))]
    for path in sorted(chosen - {*studies, *(stage.folder.path.resolve() for stage in stages)}):
        raise UserError(f"{path} is not a stage or a study in {runs_dir}. `captionrl runs` lists the stages.")

    found = [Removable(path, "study", folder_size(path), [path / RECORD_FILE]) for path in studies if path in chosen]
    for study in found:
        study.kept_because = "" if study.is_free() else IN_USE
    leaving = {study.path for study in found if not study.kept_because}
    reasons = {
        key: f"a study needs it, until you run `captionrl clean {path}`"
        for path in studies
        if path not in leaving
        for key in _keys(path)
    }
    candidates = []
    for stage in stages:
        if stage.folder.path.resolve() in chosen if named else _is_due(stage.listed, keys.older_than):
            candidates.append(stage)
            reasons |= {} if stage.removable().is_free() else {stage.key: IN_USE}
        else:
            reasons.setdefault(stage.key, "a copy of it stays")
    _keep_inputs(stages, candidates, reasons)
    for stage in candidates:
        found.append(stage.removable())
        found[-1].kept_because = reasons.get(stage.key, "")
    if not named:
        caches = (
            {Path(keys.cache_dir).expanduser()} if keys.cache_dir else {_cache_of(s.config) for s in stages if s.config}
        )
        kept = [stage.config for stage in stages if stage.key in reasons]
        for cache in sorted({path.resolve() for path in caches}):
            found += _unused_in_cache(cache, kept)
    return found


def _is_due(run: Listed, older_than: float | None) -> bool:
    """A damaged run may be one that a newer release wrote, and a name says that the user cares for it."""
    if run.names or run.state == "damaged":
        return False
    return run.state == "stopped" if older_than is None else run.seconds_old >= older_than * SECONDS_PER_DAY


def _keys(study: Path) -> list[str]:
    record = StudyRecord.load(study)
    return [*record.stages, *(run.key for row in record.rows for run in row.runs)]


def _keep_inputs(stages: Sequence[_Stage], candidates: Sequence[_Stage], reasons: dict[str, str]) -> None:
    """Adds to `reasons` every stage that one in it was trained from."""
    known_as = {stage.key: stage for stage in stages}
    if {*reasons, *(source for stage in stages for source in stage.inputs)} - known_as.keys():
        by_digest = {file_digest(stage.folder.model): stage for stage in candidates if stage.folder.model.exists()}
        known_as |= by_digest
        reasons |= {stage.key: reasons[digest] for digest, stage in by_digest.items() if digest in reasons}
    kept = [stage for stage in stages if stage.key in reasons]
    for stage in kept:  # grows as inputs are found
        for source in filter(None, map(known_as.get, stage.inputs)):
            if source.key not in reasons:
                reasons[source.key] = f"{stage.folder.path.name} was trained from it"
                kept.append(source)


def _cache_of(config: Mapping[str, Any]) -> Path:
    return Path(config.get("working_dir", ".")) / Path(config.get("cache_dir", DEFAULT_CACHE_DIR)).expanduser()


def _unused_in_cache(cache: Path, kept: Sequence[Mapping[str, Any]]) -> list[Removable]:
    """Only what can be made again. Downloaded data sets stay."""
    encoders = {config.get("model") or config.get("encoder") for config in kept}
    found = []
    for header in sorted(cache.glob("features/*/store.json")):
        folder, spec = header.parent, FeatureStore(header.parent).encoder
        is_unnamed = spec and (spec.name == READY or spec.name.startswith("open_clip-"))  # no setting names these
        if not (spec and spec.name in encoders) and not (is_unnamed and kept):
            found.append(Removable(folder, "features", folder_size(folder), [*folder.glob("*.f16")], folder / "lock"))
    for source in sorted(cache.glob(f"{UNPACKED}/*/{SOURCE_FILE}")):
        folder, shard = source.parent, Path(os.fsdecode(source.read_bytes()))
        is_current = shard.exists() and unpacked_folder(shard, cache) == folder
        if not (is_current and any(shard.is_relative_to(config.get("data", "")) for config in kept)):
            found.append(Removable(folder, "unpacked shard", folder_size(folder), [folder.parent / IN_USE_FILE]))
    for each in found:
        each.kept_because = "" if each.is_free() else IN_USE
    return found
