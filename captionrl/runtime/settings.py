"""Checking and restoring the typed settings that stand beside each part."""

import math
from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any, get_args, get_origin, get_type_hints

from captionrl.errors import UserError


def require_range(settings: object, *names: str, low: float, high: float = math.inf) -> None:
    """Refuse any of the named settings that is set and lies outside [low, high]."""
    for name in names:
        value = getattr(settings, name)
        if value is not None and not (low <= value <= high and math.isfinite(value)):
            wanted = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
            raise UserError(f"{name} must be {wanted}, not {value}.")


def from_plain[T](kind: type[T], values: Mapping[str, Any]) -> T:
    """The reverse of `dataclasses.asdict`. Values that `kind` has no field for are left out."""
    types = get_type_hints(kind)
    return kind(**{name: _typed(types[name], value) for name, value in values.items() if name in types})


def _typed(kind: Any, value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    if get_origin(kind) is dict:
        return {name: _typed(get_args(kind)[1], entry) for name, entry in value.items()}
    section = next(filter(is_dataclass, [kind, *get_args(kind)]), None)
    return from_plain(section, value) if isinstance(section, type) else value
