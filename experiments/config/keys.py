"""`key=value` arguments, and applying them to typed settings with errors that name the key."""

import difflib
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
lazy from pytorch_lightning import Trainer  # `captionrl caption` has no use for Lightning

from captionrl.errors import UserError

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
}


@cache
def trainer_keys() -> list[str]:
    return sorted(set(inspect.signature(Trainer).parameters) - RESERVED_TRAINER_KEYS)


class Typed(str):
    """A value from the command line. Whether it is text or YAML depends on the key that gets it."""


def parse_arguments(arguments: Iterable[str]) -> dict[str, Any]:
    pairs = {}
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if not equals or not key:
            raise UserError(f"Expected key=value, such as size=small, not '{argument}'.")
        pairs[key] = Typed(value)
    return pairs


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted keys and their values. An empty section stays, since it switches a part on."""
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def type_of(schema: Any, key: str) -> Any:
    """The type of a dotted key, or None if the schema has no such key."""
    path = key.split(".")
    if path[0] == "trainer" and len(path) > 1 and path[1] not in trainer_keys():
        return None
    for name in path:
        if is_dataclass(schema):
            schema = {field.name: field.type for field in fields(schema)}.get(name)
        elif schema is not Any:
            schema = get_args(schema)[1] if get_origin(schema) is dict else None
        if isinstance(schema, UnionType):
            (schema,) = set(get_args(schema)) - {NoneType}
    return schema


def keys_of(schema: Any, asked: str) -> Iterator[str]:
    """A schema's keys. Where any name goes, as for a reward, it is the name that was `asked` for."""
    for field in fields(schema):
        kind = type_of(schema, field.name)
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
    if USUAL_NAMES.get(key) in keys:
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
    kind = type_of(schema, key)
    if kind is None:
        raise unknown_key(key, keys_of(schema, key), where)
    try:
        if isinstance(value, Typed):
            is_text = kind is str or (is_dataclass(kind) and type_of(kind, "use") and not value.startswith("{"))
            value = str(value) if is_text and value != "null" else OmegaConf.from_dotlist([f"v={value}"]).v
        if is_dataclass(kind) and re.fullmatch(r"[-+.\de]+|true|false", str(value).lower()):
            example = f"{key}.weight={value}" if type_of(kind, "weight") else f"{key}.{next(keys_of(kind, ''))}=..."
            raise UserError(
                f"{key}{where} is a section. Set one of its keys, as in {example}, or null to switch it off."
            )
        if isinstance(value, str):
            value = value.replace("${", r"\${")  # a path or a name, never an interpolation
            if is_dataclass(kind) and type_of(kind, "use"):  # decoder=haf
                key = f"{key}.use"
        for name in reversed(key.split(".")):
            value = {name: value}
        config.merge_with(value)
    except (OmegaConfBaseException, yaml.YAMLError) as error:
        raise UserError(f"Bad value for {key}{where}: {str(error).splitlines()[0]}") from error


def apply(schema: type, pairs: Mapping[str, Any]) -> Any:
    """An instance of the dataclass `schema`, with these keys set."""
    config = OmegaConf.structured(schema)
    for key, value in pairs.items():
        assign(config, key, value)
    return OmegaConf.to_object(config)
