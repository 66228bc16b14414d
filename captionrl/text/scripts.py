"""Scripts that are written without spaces between words."""

import re
import unicodedata
from collections.abc import Sequence

_UNSPACED = (
    "\u0e00-\u0eff"  # Thai, Lao
    "\u0f00-\u109f"  # Tibetan, Myanmar
    "\u1780-\u17ff"  # Khmer
    "\u3001-\u312f\u31a0-\u31ff\uff01-\uff0f\uff1a-\uff20\uff61-\uff9f"  # kana, bopomofo and their punctuation
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Chinese characters
)
UNSPACED_RUN = re.compile(f"([{_UNSPACED}]+)")

_SAMPLE = 2000
# Segmented Chinese and Japanese average under 2 characters a word and segmented Thai about 4; a clause is far longer.
_LONGEST_MEAN_WORD = 5


def is_unspaced(texts: Sequence[str]) -> bool:
    """Whether most of these captions are in a script without spaces and have not been segmented into words."""
    sample = texts[:: len(texts) // _SAMPLE + 1]
    if not UNSPACED_RUN.search("".join(sample)):
        return False
    words = [word for text in sample for word in text.split()]
    unspaced_lengths = [len(characters(run)) for word in words if (run := "".join(UNSPACED_RUN.findall(word)))]
    if sum(unspaced_lengths) <= len(words) - len(unspaced_lengths):
        return False
    hardly_any_spaces = len(words) < 2 * len(sample)
    return hardly_any_spaces or sum(unspaced_lengths) > _LONGEST_MEAN_WORD * len(unspaced_lengths)


def characters(run: str) -> list[str]:
    """The characters of `run`, each with the combining marks that follow it."""
    found: list[str] = []
    for character in run:
        if found and unicodedata.category(character)[0] == "M":
            found[-1] += character
        else:
            found.append(character)
    return found


def space_out(text: str) -> str:
    """`text` with spaces around each character of an unspaced script."""
    return UNSPACED_RUN.sub(lambda run: f" {' '.join(characters(run[0]))} ", text)
