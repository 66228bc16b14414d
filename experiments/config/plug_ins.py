"""The parts that a stage's settings name, and a check of the keys that are given to them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

import pytorch_lightning as pl

from captionrl.errors import UserError
from captionrl.metrics.chair import CHAIR
from captionrl.metrics.scores import parse_metrics
from captionrl.metrics.user_metrics import metric_name
from captionrl.networks.decoders import find_decoder
from captionrl.runtime.plugins.parts import accepted_options, find_part, is_users
from experiments.config.keys import OPTIONS, unknown_key
from experiments.config.schema import CaptionerConfig, PartSettings, RlConfig, StageConfig, XeConfig
from lightning_modules.rl.baselines import BASELINES
from lightning_modules.rl.objectives import OBJECTIVES
from rewards.as_metrics import split_off_rewards
from rewards.credit.user_credit import EVEN
from rewards.registry import reward_options

LIGHTNING_PARTS = {
    "callback": {name: getattr(pl.callbacks, name) for name in pl.callbacks.__all__},
    "logger": {name: getattr(pl.loggers, name) for name in pl.loggers.__all__},
}


class PlugIn(NamedTuple):
    key: str
    options: Mapping[str, Any]
    accepted: Mapping[str, Any] | None  # the options' names and defaults; None if it takes any
    section: Any = None  # the dataclass of its other keys


def check_plug_ins(config: StageConfig) -> None:
    """Finds every part, so that a wrong name or key shows before anything trains."""
    _check(_plug_ins(config))


def check_metrics(metrics: Sequence[str], options: Mapping[str, Any]) -> None:
    _check(_metrics(metrics, options))


def _check(plug_ins: Iterator[PlugIn]) -> None:
    for key, options, accepted, section in plug_ins:
        for name, value in options.items() if accepted is not None else ():
            assert accepted is not None
            if name not in accepted:
                others = [field.name for field in fields(section) if field.name != OPTIONS] if section else []
                raise unknown_key(f"{key}.{name}", (f"{key}.{known}" for known in [*accepted, *others]))
            default = accepted[name]
            if isinstance(default, int | float) and isinstance(value, str) and not is_users(value):
                raise UserError(f"Bad value for {key}.{name}: it takes a value such as {default}, not '{value}'.")


def _plug_ins(config: StageConfig) -> Iterator[PlugIn]:
    for kind, entries in (("callback", config.callbacks), ("logger", config.loggers)):
        for name, use, settings in named_parts(entries):
            found = find_part(kind, use, LIGHTNING_PARTS[kind])
            accepted = accepted_options(found, 0) if isinstance(found, type) else {}
            yield PlugIn(f"{kind}s.{name}", settings.options, accepted, settings)
    if isinstance(config, CaptionerConfig):
        yield from _metrics(config.all_metrics(), config.metrics_options)
    if isinstance(config, XeConfig):
        decoder = config.decoder
        accepted = accepted_options(find_decoder(decoder.use), 2)
        yield PlugIn("decoder", decoder.options, accepted if is_users(decoder.use) else {}, decoder)
    if isinstance(config, RlConfig):
        for name, use, reward in config.reward_terms():
            yield PlugIn(f"rewards.{name}", reward.options, reward_options(use), reward)
        for key, built_in, arguments in (
            ("baseline", BASELINES, 2),
            ("objective", OBJECTIVES, 1),
            ("credit", {EVEN: None}, 3),
        ):
            found = find_part(key, getattr(config, key), built_in)
            yield PlugIn(key, getattr(config, f"{key}_{OPTIONS}"), accepted_options(found, arguments))


def _metrics(metrics: Sequence[str], options: Mapping[str, Any]) -> Iterator[PlugIn]:
    of_text, rewards = split_off_rewards(metrics, options)
    parse_metrics([use for use in of_text if not is_users(use)], options={CHAIR: options.get(CHAIR, {})})
    own = {metric_name(use): find_part("metric", use, {}) for use in of_text if is_users(use)}
    names = [*own, *(metric_name(use) for _, use, _ in rewards), *[CHAIR] * (CHAIR in map(str.lower, of_text))]
    yield PlugIn("metrics", options, dict.fromkeys(names))
    for name, found in own.items():
        yield PlugIn(f"metrics.{name}", options.get(name, {}), accepted_options(found, 2))
    for _, use, reward in rewards:
        yield PlugIn(f"metrics.{metric_name(use)}", reward.options, reward_options(use), reward)
    parse_metrics(of_text, options=options)


def named_parts(entries: Mapping[str, PartSettings | None]) -> list[tuple[str, str, PartSettings]]:
    """Each entry's name, what it uses, and its settings."""
    return [(name, settings.use or name, settings) for name, settings in entries.items() if settings]
