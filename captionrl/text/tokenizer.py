"""Captions to the tokens that pycocoevalcap's Java tokeniser gives, and back."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain

from captionrl.text.lexer import lex
from captionrl.text.rules import BRACKETS, LOOKS_PAST_SPACE, NO_BREAK_SPACE, SPLIT_WORDS
from captionrl.text.scripts import UNSPACED_RUN, is_unspaced, space_out

__all__ = ["detokenize", "is_unspaced", "tokenize", "tokenize_all"]


def tokenize(text: str) -> list[str]:
    """The official tokens of one caption, in lower case and without punctuation.

    The last token can depend on the next caption (see `tokenize_all`). This assumes that the next one starts with "A".
    """
    return lex(_composed(text), following="A ")


def tokenize_all(texts: Iterable[str], by_character: bool = False) -> list[list[str]]:
    """The official tokens of each caption. `by_character` splits Chinese, Japanese, Thai and the like.

    The official tool reads all captions as one text, and so does this: a final "letter B." gives "b" if the next
    caption opens with a word such as "A" or "The", and "b." otherwise.
    """
    lines = [space_out(text) if by_character else text for text in map(_composed, texts)]
    tokens_of = _ChunkTokens().__getitem__
    tokens = []
    for index, line in enumerate(lines):
        try:
            tokens.append(list(chain.from_iterable(map(tokens_of, line.split(" ")))))
        except _NeedsContext:
            tokens.append(lex(line, _text_after(lines, index)))
    return tokens


def _composed(text: str) -> str:
    """An accent may be stored as part of its letter or after it. Both spellings must be one word."""
    return unicodedata.normalize("NFC", text)


def _text_after(lines: list[str], index: int) -> str:
    """The lines after this one, up to the first that is not blank."""
    last = next((later for later in range(index + 1, len(lines)) if lines[later].strip()), index)
    return "\n".join(lines[index + 1 : last + 1])


class _NeedsContext(Exception):
    """This chunk's tokens may depend on its neighbours."""


class _ChunkTokens(dict[str, list[str]]):
    """A cache of the tokens of each chunk of text between two spaces. Chunks repeat, so the rules run once for each."""

    def __missing__(self, chunk: str) -> list[str]:
        if not chunk.isalpha() and LOOKS_PAST_SPACE.search(chunk):
            raise _NeedsContext
        tokens = self[chunk] = lex(chunk + " ")
        return tokens


_BRACKET_OF = {name: bracket for bracket, name in BRACKETS.items()}
_BRACKET_NAME = re.compile("|".join(_BRACKET_OF))
_CLITICS = frozenset(["'s", "'m", "'d", "'re", "'ve", "'ll", "n't"])
_JOINS_PREVIOUS = frozenset(["%", "-rrb-", "-rsb-", "-rcb-"])
_JOINS_NEXT = frozenset(["$", "#", "'t", "y'", "l'", "d'", "j'", "-lrb-", "-lsb-", "-lcb-"])


def detokenize(tokens: Sequence[str], by_character: bool = False) -> str:
    """Tokens as a person would write them. `tokenize` undoes this, except in rare cases such as a final initial."""
    pieces: list[str] = []
    start = 0  # the first token of the last piece
    for index, token in enumerate(tokens):
        text = _written(token)
        if index and _attaches(pieces[-1] + text, list(tokens[start : index + 1]), by_character):
            pieces[-1] += text
        else:
            pieces.append(text)
            start = index
    return " ".join(pieces)


def _attaches(joined: str, tokens: list[str], by_character: bool) -> bool:
    """Whether the last of `tokens` follows the others without a space, which would give `joined`."""
    previous, token = tokens[-2:]
    if token in _CLITICS or (by_character and (UNSPACED_RUN.match(previous) or UNSPACED_RUN.match(token))):
        return True
    usual = token in _JOINS_PREVIOUS or previous in _JOINS_NEXT or previous + token in SPLIT_WORDS
    return usual and tokenize_all([joined], by_character) == [tokens]


@lru_cache(maxsize=2**16)
def _written(token: str) -> str:
    if token.isalnum():
        return token
    text = _BRACKET_NAME.sub(lambda name: _BRACKET_OF[name[0]], token).replace(NO_BREAK_SPACE, " ")
    # A few tokens hold together only with their capitals, such as "M&M" and "Mass.".
    spellings = (text, text.capitalize(), text.upper())
    return next((spelling for spelling in spellings if tokenize(spelling) == [token]), text)
