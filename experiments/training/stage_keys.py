"""A stage's key: a digest of all that decides its result and is known before it runs."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, Field, asdict, fields, is_dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from captionrl.checkpoint import Checkpoint
from captionrl.errors import UserError
from captionrl.runtime.files import file_digest, value_digest
from captionrl.runtime.plugins.code_digest import SOURCE, SourceTree
from captionrl.runtime.plugins.file_reads import stamp
from captionrl.runtime.plugins.importing import read_sources
from captionrl.runtime.plugins.parts import source_digest, source_file
from captionrl.runtime.plugins.syntax import mentions_in
from datamodules.prepared import DataSettings
from experiments.config.keys import flatten
from experiments.config.plan import START_FROM, Stage
from experiments.config.plug_ins import named_parts
from experiments.config.schema import CaptionerConfig, EmbeddingConfig, RlConfig, StageConfig, XeConfig
from experiments.config.stored import NO_EFFECT_IN_TRAINER
from experiments.training.builder import own_decoder
from experiments.training.launch import TRAINER_DEFAULTS
from experiments.training.stage_code import MEASURES_REWARDS, NAMED_START, code_used_by, stage_code
from rewards.registry import REWARDS, RewardSettings

# These say where and how fast a stage runs. The data and the inputs count by their contents instead of their names.
NO_EFFECT = {
    "size",
    "runs_dir",
    "workers",
    "save_minutes",
    "start_from",
    "loggers",
    "gradient_checkpointing",
    *(field.name for field in fields(DataSettings)),
}


def stage_key(stage: Stage, data_fingerprint: str, input_keys: Mapping[str, str], source: SourceTree = SOURCE) -> str:
    config, names = _without_paths(stage.config), _names(stage)
    own = [text for use in users_parts(stage) for text in read_sources(Path(str(source_file(use)))).values()]
    code = [stage_code(source, frozenset(_classes(config)), names), *(code_used_by(source, text) for text in own)]
    mentions = frozenset[str]().union(*(each.mentions for each in code), *map(mentions_in, own))
    settings = {name: value for name, value in _counted(config, mentions).items() if name not in NO_EFFECT}
    return value_digest([dict(flatten(settings)), [each.digest for each in code], data_fingerprint, input_keys])[:12]


def users_parts(stage: Stage) -> list[str]:
    """The `file.py:name` of each part of the user's own that runs in this stage."""
    config = stage.config
    uses = [own_decoder(stage), *(use for _, use, _ in named_parts(config.callbacks))]
    if isinstance(config, CaptionerConfig):
        uses += config.all_metrics()
    if isinstance(config, RlConfig):
        uses += [config.baseline, config.credit, config.objective]
        uses += [use for _, use, _ in sorted(config.reward_terms(), key=lambda term: term[0])]
    return [use for use in uses if use and source_file(use)]


def _without_paths(config: StageConfig) -> StageConfig:
    """A copy that has a digest of the contents wherever the settings name a file, and no idle trainer setting."""
    config = copy.copy(config)
    trainer = TRAINER_DEFAULTS | config.trainer
    config.trainer = {name: value for name, value in trainer.items() if name not in NO_EFFECT_IN_TRAINER}
    callbacks = named_parts(config.callbacks)
    config.callbacks = {name: replace(settings, use=source_digest(use)) for name, use, settings in callbacks}
    if isinstance(config, CaptionerConfig):
        config.metrics, config.monitor = ",".join(map(source_digest, config.all_metrics())), config.monitored()
    if isinstance(config, XeConfig):
        config.decoder = replace(config.decoder, use=source_digest(config.decoder.use))
    if isinstance(config, RlConfig):
        config.start_decoder = config.start_decoder and source_digest(config.start_decoder)
        parts = config.baseline, config.credit, config.objective
        config.baseline, config.credit, config.objective = map(source_digest, parts)
        terms, config.rewards = config.reward_terms(), {}
        for name, use, settings in terms:
            config.rewards[name] = reward = copy.copy(settings)
            reward.use, reward.network, reward.clip_weights = source_digest(use), None, _clip_weights(settings)
    return config


def _clip_weights(reward: RewardSettings) -> str | None:
    file = reward.clip().file if reward.clip_weights else None
    return file_digest(file) if file else reward.clip_weights


def _counted(value: Any, mentions: frozenset[str]) -> Any:
    """Settings as plain values. One that is at its default counts only if the stage's code mentions its name."""
    if isinstance(value, dict):
        return {name: _counted(entry, mentions) for name, entry in value.items()}
    if not is_dataclass(value):
        return value
    counted = {}
    for field in fields(value):
        entry, default = getattr(value, field.name), _default(field)
        if entry != default or (entry is not None and field.name in mentions):
            counted[field.name] = _counted(entry, mentions)
    return counted


def _default(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


def _sections(settings: Any) -> Iterator[Any]:
    """A settings object, and those inside it."""
    if is_dataclass(settings):
        yield settings
    for value in settings.values() if isinstance(settings, dict) else vars(settings).values():
        if is_dataclass(value) or isinstance(value, dict):
            yield from _sections(value)


def _classes(config: StageConfig) -> Iterator[type]:
    return (kind for section in _sections(config) for kind in type(section).__mro__[:-1])


def _names(stage: Stage) -> frozenset[str]:
    """The words that may pick an entry of a registry: the settings' texts, and the settings that are switched on."""
    config = stage.config
    settings = {name: value for name, value in asdict(config).items() if name not in {*NO_EFFECT, "trainer", "metrics"}}
    names = {name for name, value in settings.items() if value}
    if isinstance(config, XeConfig) and config.start_from:
        del settings["decoder"]  # it goes on with the earlier stage's
    if isinstance(config, CaptionerConfig):
        terms = [*config.measured_rewards(), *(config.reward_terms() if isinstance(config, RlConfig) else ())]
        uses = [use for _, use, _ in terms] + [MEASURES_REWARDS] * bool(config.measured_rewards())
        names |= {*uses, *(REWARDS[use].network or use for use in uses if use in REWARDS)}
    for _, value in flatten(settings):
        texts = value if isinstance(value, list) else [value]
        names.update(word.strip() for text in texts if isinstance(text, str) for word in text.split(","))
    if not isinstance(config, EmbeddingConfig):
        names.add(_decoder(stage))
    if isinstance(stage.inputs.get(START_FROM), Path):
        names.add(NAMED_START)
    return frozenset(names)


def _decoder(stage: Stage) -> str:
    first = stage.lineage()[0]
    if isinstance(start := first.inputs.get(START_FROM), Path):
        return _decoder_in(start.resolve(), stamp(start), own_decoder(stage))
    return first.config.decoder.use if isinstance(first.config, XeConfig) else ""


@cache
def _decoder_in(checkpoint: Path, _stamp: object, own: str | None) -> str:
    try:
        return str(Checkpoint.load(checkpoint, own).require("decoder", checkpoint).settings.use)
    except UserError:  # building the stage says what is wrong, in the terms of its own keys
        return ""
