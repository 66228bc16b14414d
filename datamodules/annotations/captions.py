"""Extracts the captions from one cell or JSON value, which may be text, a list, an object or chat turns."""

import ast
import functools
import json
import math
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from datamodules.annotations.columns import plain_name

FLAGGED = object()  # stands for a caption that the data set marks as unusable

# What pandas, databases and spreadsheets write for no value.
_BLANKS = frozenset((
    "", "nan", "-nan", "null", "(null)", "<null>", "none", "na", "n/a", "n.a.", "<na>", "nat", "\\n", "undefined",
    "-", "--", "–", "—", "#n/a", "#n/a n/a", "#na", "#ref!", "#value!", "#div/0!", "#name?", "#num!", "#null!",
    "#spill!", "#calc!", "#error!", "err:502", "1.#ind", "-1.#ind", "1.#qnan", "-1.#qnan",
))  # fmt: skip
_TRUTHS = {
    **dict.fromkeys(("true", "t", "yes", "y"), True),
    **dict.fromkeys(("false", "f", "no", "n"), False),
}
_FLAG = re.compile(r"(is)?(rejected|precanned|spam|flagged|invalid|deleted)")

_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_ITEM = re.compile(rf"(?:np\.str_\()?({_STRING})\)?|(?:np\.)?nan|NaN|None|null|NULL|<NA>|NA|(\.\.\.)", re.DOTALL)
_ITEMS = re.compile(rf"\s*+(?:(?:{_ITEM.pattern})(?:\s*+,\s*+|\s++|$))*+", re.DOTALL)
# A list, NumPy's repr, R's vector, a set or Postgres array, and a tuple. Without a comma, ("Stop") is a caption.
_BRACKETS = re.compile(r"\[(.*)\]|array\(\[(.*)\](?:,\s*dtype=.*)?\)|c\((.*)\)|\{(.*)\}|\((.*,.*|)\)", re.DOTALL)
_MAX_LIST_CHARACTERS = 1_000_000

_MARKER_WORD = "start|end|bos|sos|eos|pad|cls|sep|s|begin|stop|go|(?:start|end)(?:_?of)?_?(?:seq|text|sentence)"
_MARKER = rf"(?:<[/|]?(?:{_MARKER_WORD})\|?>|\[(?:{_MARKER_WORD})\]|\b(?:start|end)_?(?:seq|sen|token)\b)"
_FIRST_MARKERS = re.compile(rf"(?:{_MARKER}\s*)+", re.IGNORECASE)
_LAST_MARKER = re.compile(rf"{_MARKER}\Z", re.IGNORECASE)
_MARKER_ENDINGS = (">", "]", "seq", "SEQ", "Seq", "sen", "token", "TOKEN")
_PLAIN_MARKERS = re.compile(r"(?:start|sos|bos|ssss) (.+) (?:end|eos|eeee)", re.IGNORECASE | re.DOTALL)

_ANSWERING_ROLES = ("gpt", "assistant", "model", "bot")


class UnclearCaptionsError(ValueError):
    """The value could be read in more than one way. The reader adds the file and line."""


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return value.strip().lower() in _BLANKS
    return value is None or (isinstance(value, float) and math.isnan(value))


def truth(value: object) -> bool | None:
    """What a yes-or-no cell says, or None if it holds something else."""
    text = str(value).strip().lower()
    with suppress(ValueError):
        return {0.0: False, 1.0: True}.get(float(text))
    return _TRUTHS.get(text)


@functools.lru_cache(maxsize=64)
def flag_keys(keys: tuple[object, ...]) -> tuple[int, ...]:
    """The indices of the columns that mark unusable captions, such as VizWiz's `is_rejected`."""
    return tuple(index for index, key in enumerate(keys) if _FLAG.fullmatch(plain_name(str(key))))


def is_flagged(row: Mapping[str, object]) -> bool:
    flag_indices = flag_keys(tuple(row))
    return bool(flag_indices) and any(truth(list(row.values())[index]) for index in flag_indices)


def captions_in(value: object) -> list[object]:
    """Each caption in a value. What is not text is passed on, for the caller to skip or refuse."""
    if isinstance(value, str):
        listed = _written_list(value.strip()) if value.rstrip().endswith(("]", ")", "}")) else None
        return [value] if listed is None else captions_in(listed) or [None]
    if not isinstance(value, list):
        return [_text(value)]
    if value and _role(value[0]):
        return [_answer(value)]
    texts = (item if isinstance(item, str) else _text(item) for item in value)
    return [caption for text in texts for caption in (text if isinstance(text, list) else (text,))]


def _text(caption: object) -> object:
    if isinstance(caption, dict):
        if is_flagged(caption):
            return FLAGGED
        for key in ("raw", "caption", "text"):
            if key in caption:
                return caption[key]
        if isinstance(caption.get("tokens"), list):
            return " ".join(map(str, caption["tokens"]))
    return caption


def _written_list(text: str) -> list[Any] | None:
    """The items of a list that was saved as text, or None if the text is a caption."""
    brackets = _BRACKETS.fullmatch(text) if len(text) < _MAX_LIST_CHARACTERS else None
    if brackets is None:
        return None
    inside = next(group for group in brackets.groups() if group is not None)
    if _ITEMS.fullmatch(inside):
        # Item by item, since NumPy writes no commas, and Python would join its strings into one.
        items = _ITEM.findall(inside)
        if any(ellipsis for _, ellipsis in items):
            if len(items) == 1:
                return None
            raise UnclearCaptionsError("the list of captions was cut short with '...'. Save it whole.")
        values = [_literal(string) if string else "" for string, _ in items]
        return None if None in values else values
    value = _literal(text)
    return value if isinstance(value, list) and all(isinstance(item, dict) for item in value) else None


def _literal(text: str) -> object:
    for parse in (json.loads, ast.literal_eval):
        with (
            suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
            warnings.catch_warnings(action="ignore"),  # Python warns about a backslash that escapes nothing
        ):
            return parse(text)
    return None


def _role(turn: object) -> str:
    if not isinstance(turn, dict) or not ("value" in turn or "content" in turn):
        return ""
    return str(turn.get("from") or turn.get("role") or "").lower()


def _parts(turn: Mapping[str, Any]) -> list[Any]:
    content = turn.get("value", turn.get("content"))
    return content if isinstance(content, list) else [content]


def _answer(turns: Sequence[Any]) -> object:
    answers = [turn for turn in turns if _role(turn) in _ANSWERING_ROLES]
    if len(answers) != 1:
        raise UnclearCaptionsError(
            f"the conversation has {len(answers)} answers from the assistant. Give it one, which is the caption."
        )
    texts = (part.get("text") if isinstance(part, dict) else part for part in _parts(answers[0]))
    return " ".join(text for text in texts if isinstance(text, str))


def images_in_turns(turns: object) -> list[object]:
    """The images that stand among the parts of chat turns, as `{"type": "image", "image": "dog.jpg"}`."""
    parts = (part for turn in turns if _role(turn) for part in _parts(turn)) if isinstance(turns, list) else ()
    images = (part.get("image") or part.get("path") or part.get("image_url") for part in parts if type(part) is dict)
    return [image for image in images if image]


def without_markers(caption: str) -> str:
    """A caption without the `<start>`, `endseq` or `[SEP]` that a script put around it."""
    text = caption.strip()
    if first := _FIRST_MARKERS.match(text):
        text = text[first.end() :]
    while text.endswith(_MARKER_ENDINGS) and (last := _LAST_MARKER.search(text, max(0, len(text) - 30))):
        text = text[: last.start()].rstrip()
    return text


def have_plain_markers(captions: Iterable[str]) -> bool:
    """Plain words such as `start` and `end` are markers only when they stand around every caption of a file."""
    return all(map(_PLAIN_MARKERS.fullmatch, captions))


def without_plain_markers(caption: str) -> str:
    return caption.partition(" ")[2].rpartition(" ")[0].strip()
