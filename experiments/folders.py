"""A stage's folder: named by all that decides its result, so a finished one is reused and a stale one never is."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from captionrl.checkpoint import MODEL_FILE
from captionrl.files import value_digest, write_json
from captionrl.formats import FORMAT_VERSIONS, check_format
from captionrl.plugins import source_digest
from datamodules.prepared import DataSettings
from experiments.keys import flatten
from experiments.schema import RlConfig, StageConfig, XeConfig

# These say where and how fast a stage runs. The data and the inputs count by their contents instead of their names.
NO_EFFECT = {"size", "runs_dir", "workers", "start_from", *(field.name for field in fields(DataSettings))}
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
        settings["baseline"] = source_digest(config.baseline)
        settings["rewards"] = {
            name: asdict(reward) | {"use": source_digest(use), "network": None}
            for name, use, reward in config.reward_terms()
        }
    # Unset values are left out, so a setting that is added later and is off by default keeps old stages valid.
    chosen = {key: value for key, value in flatten(settings) if value is not None}
    return value_digest([chosen, data_fingerprint, input_keys])[:12]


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

    def result(self) -> dict[str, Any] | None:
        """What `finish` recorded, or None for a stage that has not finished."""
        path = self.path / "result.json"
        if not path.exists():
            return None
        result: dict[str, Any] = json.loads(path.read_bytes())
        check_format("run folder", result.get("format"), self.path)
        return result if self.model.exists() else None

    def finish(self, result: dict[str, Any]) -> None:
        write_json(self.path / "result.json", {"format": FORMAT_VERSIONS["run folder"], **result})
        self.resume.unlink(missing_ok=True)
