"""Finding the objects that a caption names, by a list of words for each."""

import csv
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from captionrl.errors import UserError
from captionrl.metrics.coco_objects import COCO_OBJECTS, NOT_OBJECTS
from captionrl.runtime.plugins.file_reads import watched
from captionrl.text.scripts import space_out
from captionrl.text.tokenizer import tokenize

type Phrase = tuple[str, ...]
REFERENCES_REMEMBERED = 2**16


class Mention(NamedTuple):
    name: str  # the object's first name in the list
    position: int  # of its last word; or of the next, if only that shows that no longer name was meant


class ObjectWords:
    def __init__(self, path: str | PathLike[str] | None = None) -> None:
        """A file has a line for each object, with its names separated by commas. By default they are COCO's."""
        self.source = "COCO's objects" if path is None else str(path)
        rows = _rows(COCO_OBJECTS if path is None else read_option_file(path))
        if not rows or (len(rows) == 1 and len(rows[0]) > 1):
            raise UserError(f"{path}: put each object on a line of its own, with its other names after it.")
        self.names: dict[Phrase, str] = {}
        for row in rows:
            for phrase in map(_phrase, row):
                if (earlier := self.names.setdefault(phrase, row[0])) != row[0]:
                    raise UserError(f"{path}: '{' '.join(phrase)}' names both {earlier} and {row[0]}. Keep one.")
        # Each phrase with its object's name, or with None if it names no object.
        phrases: dict[Phrase, str | None] = {**self.names} | dict.fromkeys(
            map(_phrase, NOT_OBJECTS if path is None else ())
        )
        self._by_phrase = {plural: name for phrase, name in phrases.items() for plural in _plurals(phrase)} | phrases
        self._prefixes = {phrase[:length] for phrase in self._by_phrase for length in range(1, len(phrase))}
        self._longest = max(map(len, self._by_phrase))
        self.in_text = lru_cache(REFERENCES_REMEMBERED)(self._in_text)

    def mentions(self, words: Sequence[str]) -> Iterator[Mention]:
        """The longest name wins, so a hot dog is no dog."""
        pieces = [(piece, position) for position, word in enumerate(words) for piece in space_out(word).split()]
        spelt, start = tuple(piece for piece, _ in pieces), 0
        while start < len(spelt):
            ends = range(min(start + self._longest, len(spelt)), start, -1)
            end = next((end for end in ends if spelt[start:end] in self._by_phrase), start + 1)
            if name := self._by_phrase.get(spelt[start:end]):
                settled_at = end if spelt[start:end] in self._prefixes and end < len(spelt) else end - 1
                yield Mention(name, pieces[settled_at][1])
            start = end

    def _in_text(self, text: str) -> frozenset[str]:
        return frozenset(mention.name for mention in self.mentions(tokenize(text)))

    def in_references(self, references: Sequence[str]) -> frozenset[str]:
        return frozenset[str]().union(*map(self.in_text, references))

    def of_category(self, category: str) -> str | None:
        return self.names.get(_phrase(category))


def read_option_file(path: str | PathLike[str]) -> str:
    """The read is recorded, so a stage trains again when the file changes."""
    try:
        with watched():
            return Path(str(path)).expanduser().read_text("utf-8-sig")
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as that.") from error


def _rows(text: str) -> list[list[str]]:
    lines = (re.sub(r"[;\t，、]", ",", line) for line in text.splitlines() if not line.lstrip().startswith("#"))
    rows = ([cell.strip() for cell in row if _phrase(cell)] for row in csv.reader(lines, skipinitialspace=True))
    return [row for row in rows if row]


def _phrase(name: str) -> Phrase:
    """Scripts without spaces are compared by character, however a caption's words were split."""
    return tuple(tokenize(space_out(name)))


def _plurals(phrase: Phrase) -> list[Phrase]:
    *before, last = phrase
    if re.search("[^aeiou]y$", last):
        return [(*before, f"{last[:-1]}ies")]
    return [(*before, last + ("es" if last.endswith(("s", "x", "ch", "sh")) else "s"))]
