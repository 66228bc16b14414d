"""Captions to the tokens that pycocoevalcap's Java tokeniser gives, and back."""

import re
from collections.abc import Iterable, Sequence
from itertools import chain, islice

from captionrl.text.lexer import lex
from captionrl.text.rules import BRACKETS, LOOKS_PAST_SPACE, NO_BREAK_SPACE
from captionrl.text.scripts import UNSPACED_RUN, is_unspaced, space_out

__all__ = ["detokenize", "is_unspaced", "tokenize", "tokenize_all"]

# pycocoevalcap also lists brackets, but in capitals, which its lower-cased tokens never match.
_PUNCTUATION = frozenset(["''", "'", "``", "`", ".", "?", "!", ",", ":", "-", "--", "...", ";"])


def tokenize(text: str) -> list[str]:
    """The official tokens of one caption: in lower case and without punctuation."""
    return _words(text)


def tokenize_all(texts: Iterable[str], by_character: bool = False) -> list[list[str]]:
    """The official tokens of each caption. `by_character` splits Chinese, Japanese, Thai and the like.

    The official tool reads all captions as one text, and so does this: a final "letter B." gives "b" if the next
    caption opens with a word such as "A" or "The", and "b." otherwise.
    """
    lines = list(map(space_out, texts) if by_character else texts)
    tokens_of = _ChunkTokens().__getitem__
    tokens = []
    for index, line in enumerate(lines):
        try:
            tokens.append(list(chain.from_iterable(map(tokens_of, line.split(" ")))))
        except _NeedsContext:
            following = (lines[later] for later in range(index + 1, len(lines)))
            tokens.append(_words(line, "".join(islice(filter(str.strip, following), 1))))
    return tokens


def _words(text: str, following: str = "") -> list[str]:
    return [token for token in lex(text, following) if token not in _PUNCTUATION]


class _NeedsContext(Exception):
    """This chunk's tokens may depend on what follows it."""


class _ChunkTokens(dict[str, list[str]]):
    """The tokens of what stands between two spaces. Captions repeat these, so the rules run once for each."""

    def __missing__(self, chunk: str) -> list[str]:
        if not chunk.isalpha() and LOOKS_PAST_SPACE.search(chunk):
            raise _NeedsContext
        tokens = self[chunk] = _words(chunk + " ")
        return tokens


_BRACKET_OF = {name: bracket for bracket, name in BRACKETS.items()}
_BRACKET_NAME = re.compile("|".join(_BRACKET_OF))
_JOINS_PREVIOUS = frozenset(["'s", "'m", "'d", "'re", "'ve", "'ll", "n't", "%", "-rrb-", "-rsb-", "-rcb-"])
_JOINS_NEXT = frozenset(["$", "#", "'t", "y'", "l'", "d'", "j'", "-lrb-", "-lsb-", "-lcb-"])
_SPLIT_WORDS = frozenset([("can", "not"), ("gon", "na"), ("wan", "na"), ("got", "ta"), ("lem", "me"), ("gim", "me")])


def detokenize(tokens: Sequence[str], by_character: bool = False) -> str:
    """Tokens as a person would write them, in a way that `tokenize` reads back as the same tokens."""
    pieces: list[str] = []
    start = 0  # of the tokens in the last piece
    for index, token in enumerate(tokens):
        text = _BRACKET_NAME.sub(lambda name: _BRACKET_OF[name[0]], token).replace(NO_BREAK_SPACE, " ")
        previous = tokens[index - 1]
        if index and by_character and (UNSPACED_RUN.match(previous) or UNSPACED_RUN.match(token)):
            pieces[-1] += text
        elif (
            index
            and (token in _JOINS_PREVIOUS or previous in _JOINS_NEXT or (previous, token) in _SPLIT_WORDS)
            and tokenize_all([pieces[-1] + text], by_character) == [list(tokens[start : index + 1])]
        ):
            pieces[-1] += text
        else:
            pieces.append(text)
            start = index
    return " ".join(pieces)
