"""`key=value` arguments, and applying them to typed settings with errors that name the key."""

import difflib
import inspect
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
lazy import numpy as np
lazy from pytorch_lightning import Trainer  # `captionrl caption` has no use for Lightning

from captionrl.errors import UserError
lazy from captionrl.runtime.plugins.parts import register

OPTIONS = "options"
# The stage runner sets these itself, and most could not be written as a value.
RESERVED_TRAINER_KEYS = {"callbacks", "default_root_dir", "plugins", "use_distributed_sampler", "barebones"}
# What people type for a key whose spelling would suggest another.
USUAL_NAMES = {
    "epochs": "trainer.max_epochs",
    "steps": "trainer.max_steps",
    "learning_rate": "optimiser.lr",
    "device": "trainer.accelerator",
    "gpus": "trainer.devices",
    "beam": "beam_size",
    "trainer.callbacks": "callbacks.NAME.use",
}


@cache
def trainer_keys() -> list[str]:
    return sorted(set(inspect.signature(Trainer).parameters) - RESERVED_TRAINER_KEYS)


class Typed(str):
    """A value from the command line. Whether it is text or YAML depends on the key that gets it."""


def parse_arguments(arguments: Iterable[str]) -> dict[str, Any]:
    pairs = {}
    for argument in arguments:
        key, equals, value = argument.removeprefix("--").partition("=")  # a W&B sweep's agent passes --key=value
        if not equals or not key:
            raise UserError(f"Expected key=value, such as size=small, not '{argument}'.")
        pairs[key] = Typed(value)
    return pairs


def spelt(value: Any) -> str:
    """As a user would type it."""
    return value if isinstance(value, str) else json.dumps(value)


def python_keys(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Keys from Python as plain values under dotted names. A function or any other object is replaced by a name."""
    return {key: plain_value(key, value) for key, value in flatten(keys)}


def plain_value(key: str, value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, list | tuple | range):
        items = [plain_value(key, item) for item in value]
        return ",".join(items) if key.rpartition(".")[2] in ("metrics", "ensemble") else items
    if isinstance(value, Mapping):
        return {name: plain_value(name, item) for name, item in value.items()}
    return value if isinstance(value, str | int | float | None) else register(value)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted keys and their values. An empty section stays, since it switches a part on."""
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def type_of(schema: Any, key: str) -> Any:
    """The type of a dotted key, or None if the schema has no such key."""
    path = stored_key(schema, key).split(".")
    if path[0] == "trainer" and len(path) > 1 and path[1] not in trainer_keys():
        return None
    for name in path:
        schema = _inner_type(schema, name)
    return schema


def _inner_type(schema: Any, name: str) -> Any:
    if is_dataclass(schema):
        schema = {field.name: field.type for field in fields(schema)}.get(name)
    elif schema is not Any:
        schema = get_args(schema)[1] if get_origin(schema) is dict else None
    if isinstance(schema, UnionType):
        (schema,) = set(get_args(schema)) - {NoneType}
    return schema


def stored_key(schema: Any, key: str) -> str:
    """Where the settings keep a key. A plug-in's own keys, which no schema knows, go into its options.

    `rewards.short.limit` is kept as `rewards.short.options.limit`, and `objective.clip` as `objective_options.clip`.
    """
    path = key.split(".")
    for depth, name in enumerate(path):
        before, after = path[:depth], path[depth + 1 :]
        if after and _has_field(schema, f"{name}_{OPTIONS}"):
            return ".".join([*before, name] if after == ["use"] else [*before, f"{name}_{OPTIONS}", *after])
        if _has_field(schema, OPTIONS) and not _has_field(schema, name):
            return ".".join([*before, OPTIONS, name, *after])
        schema = _inner_type(schema, name)
    return key


def _has_field(schema: Any, name: str) -> bool:
    return is_dataclass(schema) and any(field.name == name for field in fields(schema))


def keys_of(schema: Any, asked: str) -> Iterator[str]:
    """A schema's keys. Where any name goes, as for a reward, it is the name that was `asked` for."""
    for field in fields(schema):
        kind = type_of(schema, field.name)
        if field.name.endswith(OPTIONS):
            continue
        if field.name == "trainer":
            yield from (f"trainer.{key}" for key in trainer_keys())
        elif get_origin(kind) is dict:
            entry = f"{field.name}.{[*asked.split('.'), 'NAME'][1]}"
            yield from (f"{entry}.{key}" for key in keys_of(type_of(schema, entry), ""))
        elif is_dataclass(kind):
            yield from (f"{field.name}.{key}" for key in keys_of(kind, ""))
        else:
            yield field.name


def unknown_key(key: str, known: Iterable[str], where: str = "") -> UserError:
    keys = list(known)
    if USUAL_NAMES.get(key) in keys or key == "trainer.callbacks":
        return UserError(f"Unknown key '{key}'{where}. Did you mean '{USUAL_NAMES[key]}'?")
    if key.partition(".")[0] == "decoder" and "start_from" in keys and "decoder.use" not in keys:
        return UserError(f"'{key}'{where} belongs to the XE stage. Set it in the recipe that start_from names.")
    # A right name in the wrong place, such as `lr` or `max_steps`, is the commonest slip.
    nearest = [other for other in keys if other.rpartition(".")[2] == key.rpartition(".")[2]]
    if "." in key or not nearest:
        short_forms = [other.removesuffix(".use") for other in keys if other.endswith("decoder.use")]
        nearest = difflib.get_close_matches(key.lower(), keys + short_forms, n=1, cutoff=0.5) or nearest
    advice = f"Did you mean '{nearest[0]}'?" if nearest else "docs/recipes.md lists the keys."
    return UserError(f"Unknown key '{key}'{where}. {advice}")


def assign(config: DictConfig, key: str, value: Any, where: str = "") -> None:
    schema = OmegaConf.get_type(config)
    kind, stored = type_of(schema, key), stored_key(schema, key)
    if kind is None:
        raise unknown_key(key, keys_of(schema, key), where)
    try:
        if isinstance(value, Typed):
            is_text = kind is str or (_has_field(kind, "use") and not value.startswith("{"))
            value = str(value) if is_text and value != "null" else OmegaConf.from_dotlist([f"v={value}"]).v
        if is_dataclass(kind) and re.fullmatch(r"[-+.\de]+|true|false", str(value).lower()):
            example = f"{key}.weight={value}" if _has_field(kind, "weight") else f"{key}.{next(keys_of(kind, ''))}=..."
            raise UserError(
                f"{key}{where} is a section. Set one of its keys, as in {example}, or null to switch it off."
            )
        if isinstance(value, str):
            value = value.replace("${", r"\${")  # a path or a name, never an interpolation
            if _has_field(kind, "use"):  # decoder=haf
                stored = f"{stored}.use"
        if isinstance(value, Mapping) and value and is_dataclass(kind):  # some of its keys may be options
            for inner_key, inner_value in options_last(schema, flatten(value, f"{key}.")):
                assign(config, inner_key, inner_value, where)
            return
        _drop_options_of_replaced_part(config, stored, value)
        for name in reversed(stored.split(".")):
            value = {name: value}
        config.merge_with(value)
    except (OmegaConfBaseException, yaml.YAMLError) as error:
        raise UserError(f"Bad value for {key}{where}: {str(error).splitlines()[0]}") from error


def _drop_options_of_replaced_part(config: DictConfig, stored: str, use: Any) -> None:
    options = f"{stored.removesuffix('use')}{OPTIONS}" if stored.endswith(".use") else f"{stored}_{OPTIONS}"
    if (
        isinstance(use, str)
        and OmegaConf.select(config, options)
        and OmegaConf.select(config, stored) not in (use, None)
    ):
        OmegaConf.update(config, options, {}, merge=False)


def options_last(schema: Any, pairs: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Naming another part drops the settings of the one before, so a part is named before it gets its own."""
    return sorted(pairs, key=lambda pair: f"{OPTIONS}." in stored_key(schema, pair[0]))


def apply(schema: type, pairs: Mapping[str, Any]) -> Any:
    """An instance of the dataclass `schema`, with these keys set."""
    config = OmegaConf.structured(schema)
    for key, value in options_last(schema, pairs.items()):
        assign(config, key, value)
    return OmegaConf.to_object(config)
