"""A stage's folder. Its name has a digest of all that decides the result, so only an up-to-date result is reused."""

import json
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from filelock import BaseFileLock, FileLock
from omegaconf import OmegaConf

from captionrl.checkpoint import MODEL_FILE
from captionrl.errors import UserError
from captionrl.formats import FORMAT_VERSIONS, check_format
from captionrl.runtime.files import (
    atomic_write,
    file_digest,
    is_intact_zip,
    remove_partial_files,
    value_digest,
    write_json,
)


def kept_start(result: Mapping[str, Any]) -> bool:
    """Whether the stage's model is the one that it started from."""
    return bool(result.get("kept_start"))


def stage_lock(runs_dir: Path, key: str) -> BaseFileLock:
    """A lock that ends with its process. It is named by the key, since two recipes may give one stage two names."""
    return FileLock(runs_dir / f".{key}.lock")


def captions_path(checkpoint: Path, split: str, changes: Mapping[str, Any] | None = None) -> Path:
    """The name that COCO's test server asks for. Other settings get another name, so no result overwrites another."""
    name = "captionrl" if checkpoint.name == MODEL_FILE else checkpoint.stem
    suffix = f"-{value_digest(changes)[:6]}" if changes else ""
    return checkpoint.with_name(f"captions_{split}_{name}{suffix}_results.json")


@dataclass(frozen=True)
class StageFolder:
    path: Path

    @classmethod
    def find(cls, runs_dir: Path, name: str, key: str) -> StageFolder:
        """The folder with this key. Two recipes with the same stage share the folder of the one that ran first."""
        return cls(
            min((path for path in runs_dir.glob(f"*-{key}") if path.is_dir()), default=runs_dir / f"{name}-{key}")
        )

    @property
    def model(self) -> Path:
        return self.path / MODEL_FILE

    @property
    def resume(self) -> Path:
        return self.path / "resume.ckpt"

    @property
    def curves(self) -> Path:
        return self.path / "curves.jsonl"

    def read_curves(self) -> list[dict[str, float]]:
        """The rows so far. The last line of a running or killed stage may be only half there."""
        rows = []
        with suppress(FileNotFoundError, ValueError):
            for line in self.curves.read_bytes().splitlines():
                rows.append(json.loads(line))
        return rows

    def steps_done(self) -> int:
        rows = self.read_curves()
        return int(rows[-1]["step"]) if rows else 0

    def captions(self, split: str) -> Path:
        """The file in which `evaluate` saves the split's captions, when no decoding setting is overridden."""
        return captions_path(self.model, split)

    def has_captions(self, split: str) -> bool:
        """Whether the split has saved captions. Any older than the model are from an earlier epoch, and are ignored."""
        captions = self.captions(split)
        return captions.exists() and captions.stat().st_mtime >= self.model.stat().st_mtime

    def holds_captions_of(self, split: str, images: str) -> bool:
        """Whether the saved captions are this model's, for the images with that digest."""
        stamp = self._stamp_path(split)
        return self.captions(split).exists() and stamp.exists() and stamp.read_bytes() == self._stamp(split, images)

    def stamp_captions(self, split: str, images: str) -> None:
        with atomic_write(self._stamp_path(split)) as file:
            file.write(self._stamp(split, images))

    def _stamp(self, split: str, images: str) -> bytes:
        return value_digest([images, file_digest(self.model), file_digest(self.captions(split))]).encode()

    def _stamp_path(self, split: str) -> Path:
        return self.path / f".captions_{split}.digest"

    def records(self) -> list[Path]:
        """The run's own files: its checkpoints, curves, settings and results."""
        return [
            self.model,
            self.resume,
            self.curves,
            *map(self.path.joinpath, ("run.json", "result.json", "config.yaml")),
        ]

    def config(self) -> dict[str, Any]:
        try:
            return dict(yaml.safe_load((self.path / "config.yaml").read_bytes()))
        except (yaml.YAMLError, ValueError, TypeError) as error:
            raise UserError(f"{self.path / 'config.yaml'} is damaged.") from error

    def origin(self) -> dict[str, Any] | None:
        """What `begin` recorded."""
        return self._read("run.json")

    def result(self) -> dict[str, Any] | None:
        """What `finish` recorded, or None for a stage that has not finished."""
        result = self._read("result.json")
        if not (result and self.model.exists()):
            return None
        if not is_intact_zip(self.model):
            raise UserError(f"{self.model} is damaged. Restore it, or delete {self.path} to train that stage again.")
        return result

    def begin(self, config: Mapping[str, Any], origin: Mapping[str, Any], start: Mapping[str, Any]) -> str:
        """Record one more start, under the stage's lock. Returns the run's id, which lasts over resumes."""
        earlier = self.origin()
        # An old result would make the new, unfinished model look finished.
        (self.path / "result.json").unlink(missing_ok=True)
        remove_partial_files(self.path)
        run: dict[str, Any] = {"id": secrets.token_hex(6), **origin, "seed": config["seed"], "starts": []}
        run |= earlier or {}
        self._write("run.json", run | {"starts": [*run["starts"], start]})
        with atomic_write(self.path / "config.yaml") as file:
            file.write(OmegaConf.to_yaml(config).encode())
        return str(run["id"])

    def finish(self, result: dict[str, Any]) -> None:
        self._write("result.json", result)
        self.drop_resume()

    def drop_resume(self) -> None:
        with suppress(OSError):  # there is none, or the folder is someone else's
            self.resume.unlink()

    def _write(self, name: str, record: Mapping[str, Any]) -> None:
        write_json(self.path / name, {"format": FORMAT_VERSIONS["run folder"], **record})

    def _read(self, name: str) -> dict[str, Any] | None:
        path = self.path / name
        if not path.exists():
            return None
        try:
            record = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise UserError(f"{path} is damaged. Delete {self.path} to train that stage again.") from error
        check_format("run folder", record.pop("format", None), self.path)
        return record
