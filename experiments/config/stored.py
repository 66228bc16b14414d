"""A finished stage's settings, as a user would type and compare them."""

from collections.abc import Mapping
from typing import Any

from experiments.config.keys import OPTIONS, flatten

NO_EFFECT_IN_TRAINER = {
    *("accelerator", "devices", "num_nodes", "strategy", "logger", "profiler", "detect_anomaly"),
    *("enable_progress_bar", "enable_model_summary", "enable_checkpointing", "log_every_n_steps"),
    "num_sanity_val_steps",
}
PLACES_AND_SPEED = {
    "inputs",
    "start_from",
    "runs_dir",
    "cache_dir",
    "working_dir",
    "workers",
    "save_minutes",
    "loggers",
}


def typed_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are set and can change the result, by their dotted keys."""
    idle = {f"trainer.{key}" for key in NO_EFFECT_IN_TRAINER}
    return {
        key.replace(f"_{OPTIONS}.", ".").replace(f".{OPTIONS}.", "."): value
        for key, value in flatten(config)
        if value not in (None, {}) and key not in idle and key.partition(".")[0] not in PLACES_AND_SPEED
    }
