"""Statistics that reveal short, repeated or unfinished captions, which can still get high scores."""

from collections.abc import Sequence

# Words that a finished English caption hardly ever ends with. "up", "down", "by" and the like often do end one.
_BAD_ENDINGS = "a an and are at for from his in into is its of on onto or that the their to with"
BAD_ENDINGS = frozenset(_BAD_ENDINGS.split())


def describe(captions: Sequence[Sequence[str]]) -> dict[str, float]:
    """The mean length of tokenised captions, the share of them that is distinct, and the share that ends badly."""
    return {
        "length": sum(map(len, captions)) / len(captions),
        "distinct": len(set(map(tuple, captions))) / len(captions),
        "bad-endings": sum(words[-1] in BAD_ENDINGS for words in captions if words) / len(captions),
    }
