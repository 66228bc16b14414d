"""A stage's folder: named by all that decides its result, so a finished one is reused and a stale one never is."""

import json
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import yaml
from filelock import BaseFileLock, FileLock
from omegaconf import OmegaConf

from captionrl.checkpoint import MODEL_FILE
from captionrl.errors import UserError
from captionrl.files import atomic_write, file_digest, remove_partial_files, value_digest, write_json
from captionrl.formats import FORMAT_VERSIONS, check_format
from captionrl.plugins import source_digest
from datamodules.prepared import DataSettings
from experiments.keys import flatten
from experiments.schema import RlConfig, StageConfig, XeConfig
from rewards.registry import RewardSettings

# These say where and how fast a stage runs. The data and the inputs count by their contents instead of their names.
NO_EFFECT = {
    "size",
    "runs_dir",
    "workers",
    "save_minutes",
    "start_from",
    *(field.name for field in fields(DataSettings)),
}
NO_EFFECT_IN_TRAINER = {
    *("accelerator", "devices", "num_nodes", "strategy", "logger", "profiler", "detect_anomaly"),
    *("enable_progress_bar", "enable_model_summary", "enable_checkpointing", "log_every_n_steps"),
    "num_sanity_val_steps",
}


def stage_key(config: StageConfig, data_fingerprint: str, input_keys: Mapping[str, str]) -> str:
    settings = {name: value for name, value in asdict(config).items() if name not in NO_EFFECT}
    settings["trainer"] = {name: value for name, value in config.trainer.items() if name not in NO_EFFECT_IN_TRAINER}
    if isinstance(config, XeConfig):
        settings["decoder"]["use"] = source_digest(config.decoder.use)
    if isinstance(config, RlConfig):
        settings["start_decoder"] = config.start_decoder and source_digest(config.start_decoder)
        settings["baseline"] = source_digest(config.baseline)
        settings["rewards"] = {
            name: asdict(reward) | {"use": source_digest(use), "network": None, "clip_weights": _clip_weights(reward)}
            for name, use, reward in config.reward_terms()
        }
    # Unset values are left out, so a setting that is added later and is off by default keeps old stages valid.
    chosen = {key: value for key, value in flatten(settings) if value is not None}
    return value_digest([chosen, data_fingerprint, input_keys])[:12]


def _clip_weights(reward: RewardSettings) -> str | None:
    file = reward.clip().file if reward.clip_weights else None
    return file_digest(file) if file else reward.clip_weights


def stage_lock(runs_dir: Path, key: str) -> BaseFileLock:
    """By key and not by folder, since two recipes may give one stage two names. It ends with its process."""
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
    def find(cls, runs_dir: Path, name: str, key: str) -> "StageFolder":
        """Two recipes that come to the same stage share the folder of the one that ran first."""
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
        """Where `evaluate` puts them, when it decodes as the model was trained to."""
        return captions_path(self.model, split)

    def has_captions(self, split: str) -> bool:
        """Those that are older than the model came from an earlier epoch, while the stage was still training."""
        captions = self.captions(split)
        return captions.exists() and captions.stat().st_mtime >= self.model.stat().st_mtime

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
        return result if self.model.exists() else None

    def begin(self, config: Mapping[str, Any], origin: Mapping[str, Any], start: Mapping[str, Any]) -> str:
        """Record one more start, under the stage's lock. Returns the run's id, which lasts over resumes."""
        earlier = self.origin()
        (self.path / "result.json").unlink(missing_ok=True)  # its model is gone, and it must not vouch for the next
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
