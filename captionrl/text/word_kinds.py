"""Rough kinds of English word, by word lists, to summarise which words REN gives credit to."""

from collections.abc import Iterable
from statistics import fmean

from captionrl.text.special import EOS, SPECIAL_TOKENS

_WORDS = {
    "article": "a an the",
    "preposition": "above across against along around at behind beside by down for from in inside into near next of "
    "off on onto out over through to toward towards under up with",
    "linking word": "and are as be has have her his is it its that their there while who",
    "colour": "black blond blonde blue brown gray green grey orange pink purple red tan white yellow",
    "number": "one two three four five six several many some",
    "end": SPECIAL_TOKENS[EOS],
}
_KINDS = {word: kind for kind, words in _WORDS.items() for word in words.split()}
_NOUNS_IN_ING = {"building", "ceiling", "clothing", "something", "string", "swing"}
KINDS = ("other", "-ing verb", *_WORDS)  # "other" is mostly nouns


def kind_of(token: str) -> str:
    word = token.strip().lower()
    is_verb = word.endswith("ing") and len(word) > 4 and word not in _NOUNS_IN_ING
    return _KINDS.get(word) or ("-ing verb" if is_verb else "other")


def mean_by_kind(weighted_tokens: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Of the kinds that occur."""
    weights: dict[str, list[float]] = {kind: [] for kind in KINDS}
    for token, weight in weighted_tokens:
        weights[kind_of(token)].append(weight)
    return {kind: fmean(values) for kind, values in weights.items() if values}
