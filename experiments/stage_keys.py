"""A stage's key: a digest of all that decides its result."""

from collections.abc import Mapping
from dataclasses import asdict, fields

from captionrl.files import file_digest, value_digest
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
