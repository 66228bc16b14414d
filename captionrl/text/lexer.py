"""Applying the tokeniser's rules to text."""

import re
import unicodedata

from captionrl.text import abbreviations
from captionrl.text.rules import DIGIT_STAND_IN, LETTER_STAND_IN, MARK_STAND_IN, RULES, SPLIT_WORDS

_LINE_BREAKS = "\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"
_WORD_SIGNS = re.compile("[\u02c2-\u02ff\u0375\u0384\u0385\u03f6\u055a-\u055f\u06dd\u06de\u06e9\u06fd\u06fe\u070f]")
_EMOJI_MARKS = re.compile("[\u20d0-\u20ff\ufe00-\ufe0f\U000e0100-\U000e01ef]")
# pycocoevalcap also lists brackets, but in capitals, which its lower-cased tokens never match.
_PUNCTUATION = frozenset(["''", "'", "``", "`", ".", "?", "!", ",", ":", "-", "--", "...", ";"])
# A fast path that skips the rules for most text: spaces, or a word with at most a comma or full stop after it.
_PLAIN = re.compile(r" +|([A-Za-z]+)([.,]?)[ \n](?!\.)")


class _StandIns(dict[int, str]):
    """A `str.translate` table that maps each non-ASCII letter, mark or digit to one stand-in character of its kind.

    `re` has no Unicode classes such as "any letter". The table is filled on demand, because filling it all is slow.
    """

    def __missing__(self, code: int) -> str:
        character = chr(code)
        category = unicodedata.category(character)
        if character in _LINE_BREAKS:
            character = " "
        elif character.isascii() or _EMOJI_MARKS.match(character):
            pass
        elif category[0] == "L":
            character = LETTER_STAND_IN
        elif category[0] == "M" or _WORD_SIGNS.match(character):
            character = MARK_STAND_IN
        elif category == "Nd":
            character = DIGIT_STAND_IN
        self[code] = character
        return character


_STAND_INS = _StandIns()
_BREAKS_AS_SPACES = str.maketrans(dict.fromkeys("\n" + _LINE_BREAKS, " "))


def lex(text: str, following: str = "") -> list[str]:
    """The lower-case tokens of `text`, without punctuation. Rules may look ahead into the `following` line."""
    if not text.isprintable():
        text = text.translate(_BREAKS_AS_SPACES)
    match_text = f"{text}\n{following}\n"
    if not (match_text.isascii() and following.isprintable()):
        match_text = match_text.translate(_STAND_INS)
    tokens = []
    position = 0
    while position < len(text):
        token, position = _plain_token(match_text, position) or _longest_token(text, match_text, position)
        if token and token not in _PUNCTUATION:
            tokens.append(token)
    return tokens


def _plain_token(match_text: str, position: int) -> tuple[str, int] | None:
    match = _PLAIN.match(match_text, position)
    if match is None:
        return None
    word = (match[1] or "").lower()
    if word in SPLIT_WORDS or (match[2] == "." and (len(word) == 1 or word in abbreviations.ALL)):
        return None
    return word, match.end()


def _longest_token(text: str, match_text: str, position: int) -> tuple[str, int]:
    longest, end, token = position, position + 1, ""  # a character that no rule takes is dropped
    for pattern, spell in RULES:
        match = pattern.match(match_text, position)
        if match and match.end() > longest:
            longest, end = match.end(), match.end(pattern.groups)
            token = spell(text[position:end])
    return token.lower(), end
