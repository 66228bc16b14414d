"""Checks for the typed settings that stand beside each part."""

import math

from captionrl.errors import UserError


def require_range(settings: object, *names: str, low: float, high: float = math.inf) -> None:
    """Refuse any of the named settings that is set and lies outside [low, high]."""
    for name in names:
        value = getattr(settings, name)
        if value is not None and not (low <= value <= high and math.isfinite(value)):
            wanted = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
            raise UserError(f"{name} must be {wanted}, not {value}.")
