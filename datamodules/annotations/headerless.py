"""Guesses the columns of a table without a header from their contents."""

import re
from collections.abc import Sequence

from captionrl.images.loading import is_image_name
from captionrl.text.scripts import UNSPACED_RUN
from datamodules.annotations.captions import is_blank
from datamodules.annotations.columns import Columns, image_column
from datamodules.annotations.entries import split_of

_DIGIT = re.compile(r"\d")


def guess_columns(rows: Sequence[Sequence[str]], needs_digits: bool) -> Columns | None:
    """One column of files or ids and one of sentences. Any others must hold numbers or split names.

    `needs_digits` is for separators that also occur in prose, where `Hello, my friend` must not pass as a row.
    """
    width = len(rows[0]) if rows else 0
    if width < 2 or any(len(row) > width for row in rows):
        return None
    columns = [[row[index].strip() if index < len(row) else "" for row in rows] for index in range(width)]
    candidates = [index for index, cells in enumerate(columns) if not all(map(split_of, cells))]
    files = [index for index in candidates if all(map(is_image_name, columns[index]))]
    sentences = [index for index in candidates if index not in files and _are_sentences(columns[index])]
    remaining = [index for index in candidates if index not in files + sentences]
    ids = [index for index in remaining if not all(cell.isdecimal() for cell in columns[index])]
    images = files + ids or remaining
    if len(images) != 1 or len(sentences) != 1 or not (files or _are_ids(columns[images[0]], needs_digits)):
        return None
    return Columns(images[0], (sentences[0],))


def _are_sentences(cells: Sequence[str]) -> bool:
    texts = [cell for cell in cells if not is_blank(cell)]
    return 2 * sum(" " in text or bool(UNSPACED_RUN.search(text)) for text in texts) > len(texts)


def _are_ids(cells: Sequence[str], needs_digits: bool) -> bool:
    if not all(cell and " " not in cell for cell in cells) or image_column(cells[:1]) is not None:
        return False
    has_digits = [bool(_DIGIT.search(cell)) for cell in cells]
    is_title = not has_digits[0] and len(cells) > 1 and all(has_digits[1:])  # an unknown header above numbered ids
    return all(has_digits) or not (needs_digits or is_title)
