"""Statistics that reveal short, repeated or unfinished captions, which can still get high scores."""

from collections.abc import Sequence

# Words that a finished English caption hardly ever ends with. "up", "down", "by" and the like often do end one.
_BAD_ENDINGS = "a an and are at for from his in into is its of on onto or that the their to with"
BAD_ENDINGS = frozenset(_BAD_ENDINGS.split())
LONGEST_PHRASE = 32  # in words; it keeps the search for a repeat linear in a caption's length


def describe(captions: Sequence[Sequence[str]]) -> dict[str, float]:
    """The mean length of tokenised captions, and the shares that are distinct, end badly and repeat themselves."""
    return {
        "length": sum(map(len, captions)) / len(captions),
        "distinct": len(set(map(tuple, captions))) / len(captions),
        "bad-endings": sum(words[-1] in BAD_ENDINGS for words in captions if words) / len(captions),
        "repeats": sum(map(says_twice_in_a_row, captions)) / len(captions),
    }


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
