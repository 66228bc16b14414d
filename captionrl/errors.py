"""The error for problems that a user can fix."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Bad input or settings. The command line prints the message without a traceback."""


def unknown(kind: str, name: str, known: Iterable[str]) -> UserError:
    """An error for a misspelt name, with the nearest known one or else all of them."""
    choices = sorted(known)
    begun = [choice for choice in choices if choice.startswith(f"{name}_")]  # beam is beam_size, and not beta
    nearest = difflib.get_close_matches(name, begun, n=1, cutoff=0) or difflib.get_close_matches(name, choices, n=1)
    advice = f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(choices)}."
    return UserError(f"Unknown {kind} '{name}'. {advice}")
