"""Statistics that reveal short, repeated or unfinished captions, which can still get high scores."""

from collections import Counter
from collections.abc import Sequence

DIAGNOSTIC_NAMES = ("length", "distinct", "bad-endings", "repeats")
# Words that a finished English caption hardly ever ends with. "up", "down", "by" and the like often do end one.
_BAD_ENDINGS = "a an and are at for from his in into is its of on onto or that the their to with"
BAD_ENDINGS = frozenset(_BAD_ENDINGS.split())
LONGEST_PHRASE = 32  # in words; it keeps the search for a repeat linear in a caption's length


def describe(captions: Sequence[Sequence[str]]) -> tuple[dict[str, float], dict[str, list[float]]]:
    """The mean length of tokenised captions, and the shares that are distinct, end badly and repeat themselves.

    And each caption's part in those, where being distinct means being the only one of its kind.
    """
    counts = Counter(map(tuple, captions))
    each: dict[str, list[float]] = {
        "length": [len(words) for words in captions],
        "distinct": [counts[tuple(words)] == 1 for words in captions],
        "bad-endings": [bool(words) and words[-1] in BAD_ENDINGS for words in captions],
        "repeats": list(map(says_twice_in_a_row, captions)),
    }
    means = {name: sum(values) / len(captions) for name, values in each.items()}
    return means | {"distinct": len(counts) / len(captions)}, each


def says_twice_in_a_row(words: Sequence[str]) -> bool:
    """Whether a word or phrase directly follows itself, as in "on a boat on a boat"."""
    places: dict[str, list[int]] = {}
    for second, word in enumerate(words):
        earlier = places.setdefault(word, [])
        if any(
            words[first:second] == words[second : 2 * second - first]
            for first in earlier[-LONGEST_PHRASE:]
            if second - first <= LONGEST_PHRASE
        ):
            return True
        earlier.append(second)
    return False
