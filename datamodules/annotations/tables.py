"""CSV, TSV, Kaggle's caption files and Flickr's token files."""

import ast
import json
import re
from collections.abc import Iterator
from pathlib import Path

from captionrl.images import IMAGE_SUFFIXES, is_image_name
from datamodules.annotations.columns import AmbiguousColumnsError, Columns, find_columns
from datamodules.annotations.entries import Annotations, Collector, NotAnnotationsError, quote, read_text

_DELIMITERS = "\t,;|"
_HEADER_WITHIN_LINES = 50
_SUFFIX = "(?i:" + "|".join(map(re.escape, IMAGE_SUFFIXES)) + ")"
_TOKEN_LINE = re.compile(r"\s*+([^\t]{1,500}?)#\d+(?:\s+(.*)|$)")
_FIRST_TOKEN_LINE = re.compile(rf"\s*+[^\t,;|]{{1,500}}{_SUFFIX}#\d+\s")
_BARE_ROW = re.compile(rf'"?[^{_DELIMITERS}]{{1,500}}{_SUFFIX}"? *([{_DELIMITERS}])')
_CAPTION_NUMBER = re.compile(r"#\d+$")


def read_table(path: Path) -> Annotations:
    text = read_text(path)
    collector = Collector(path, "line")
    start = 0
    for number, line in enumerate(text.split("\n", _HEADER_WITHIN_LINES)[:_HEADER_WITHIN_LINES], 1):
        if _FIRST_TOKEN_LINE.match(line):
            return _read_tokens(collector, text[start:], number)
        if bare := _BARE_ROW.match(line):
            # Without a header, only an image and one caption can be told apart.
            if len(_cells(collector, line, bare[1], number)) != 2:
                break
            return _read_rows(collector, text[start:], number, bare[1], ["image", "caption"], Columns(0, (1,), None))
        start += len(line) + 1
        for delimiter in _DELIMITERS:
            header = [cell.strip().strip('"') for cell in line[:10_000].rstrip(delimiter + " ").split(delimiter)]
            try:
                columns = find_columns(header)
            except AmbiguousColumnsError as error:
                raise collector.error(number, str(error)) from error
            if columns:
                return _read_rows(collector, text[start:], number + 1, delimiter, header, columns)
    first = text.lstrip()[:200].partition("\n")[0]
    raise NotAnnotationsError(
        f"{path}, line 1: found no header with an image and a caption column, such as 'image,caption'. "
        f"The file starts with {quote(first)}."
    )


def _read_tokens(collector: Collector, text: str, first_line: int) -> Annotations:
    for number, line in enumerate(text.split("\n"), first_line):
        if token := _TOKEN_LINE.match(line):
            collector.add(number, token[1], _unquoted((token[2] or "").strip()))
        elif line.strip() and not line.startswith("#"):
            raise collector.error(number, f"expected 'image.jpg#0', a tab and a caption, but found {quote(line)}.")
    return collector.finish("Flickr tokens")


def _unquoted(caption: str) -> str:
    """Undoes the quoting that a spreadsheet adds. Flickr's own quotes stand between spaces and stay."""
    quoted = re.fullmatch(r'"(?! )((?:[^"]++|"")*+)"', caption) if caption.startswith('"') else None
    return quoted[1].replace('""', '"') if quoted else caption


def _read_rows(
    collector: Collector, text: str, first_line: int, delimiter: str, header: list[str], columns: Columns
) -> Annotations:
    image_title = header[columns.image].lower()
    for number, cells in _rows(collector, text, delimiter, first_line):
        if not cells or (cells[0].startswith("#") and not any(is_image_name(cell.strip()) for cell in cells)):
            continue
        if len(cells) != len(header):
            cells = _fitted(collector, number, cells, delimiter, header, columns)
        name = cells[columns.image].strip()
        if name.lstrip("\ufeff").lower() == image_title:  # the header again, where files were joined
            continue
        written = [cells[place] for place in columns.captions]
        captions = [caption for cell in [cell for cell in written if cell] or [""] for caption in _listed(cell)]
        split = None if columns.split is None else cells[columns.split]
        collector.add(number, _CAPTION_NUMBER.sub("", name) if "#" in name else name, captions, split)
    return collector.finish("TSV" if delimiter == "\t" else "CSV")


def _fitted(
    collector: Collector, number: int, cells: list[str], delimiter: str, header: list[str], columns: Columns
) -> list[str]:
    """A row with too many or too few cells, mended where it can be read in only one way."""
    last = len(header) - 1
    if len(cells) > len(header):
        # Punctuation in an unquoted sentence is followed by a space; a separator, as a rule, is not.
        is_prose = delimiter in ",;" and all(cell.startswith(" ") for cell in cells[last + 1 :])
        if columns.captions == (last,) and is_prose:
            return [*cells[:last], delimiter.join(cells[last:])]
        raise collector.error(
            number,
            f"found {len(cells)} cells where {len(header)} were expected. "
            f"Put double quotes round a caption that holds {delimiter!r}.",
        )
    # Kaggle's Flickr30k has a row without the bar between the caption's number and its text.
    numbered = re.fullmatch(r"\s*(\d+)\s+(\S.*)", cells[-1])
    if numbered and len(cells) == last and columns.captions == (last,) and "number" in header[last - 1].lower():
        return [*cells[:-1], numbered[1], numbered[2]]
    padded = cells + [""] * (len(header) - len(cells))
    name = padded[columns.image].strip()
    if len(cells) <= columns.captions[0] and not (is_image_name(name) or name.isdecimal()):
        raise collector.error(number, f"expected an image and a caption, but found {quote(delimiter.join(cells))}.")
    return padded


def _listed(cell: str) -> list[str]:
    """The captions in a cell: one, or a list as JSON or pandas writes it."""
    text = cell.strip()
    if text.startswith("[") and text.endswith("]") and len(text) < 1_000_000:
        for parse in (json.loads, ast.literal_eval):
            try:
                value = parse(text)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
            if isinstance(value, list) and all(isinstance(item, str) for item in value):
                return value
    return [cell]


def _cells(collector: Collector, line: str, delimiter: str, number: int) -> list[str]:
    return next(_rows(collector, line, delimiter, number))[1]


def _rows(collector: Collector, text: str, delimiter: str, number: int) -> Iterator[tuple[int, list[str]]]:
    """Each row's line and cells, less empty cells at its end.

    The csv module will not do: captions that merely start with a quotation mark are common in files that quote
    nothing, and it would take the marks out of them or swallow the rows that follow.
    """
    separator = re.escape(delimiter)
    cell_pattern = re.compile(rf' *+"((?:[^"]++|"")*+)" *+(?={separator}|\n|\Z)|[^{separator}\n]*+')
    holds_a_row = re.compile(rf"\n.*{_SUFFIX} *(?:{separator}|$)|{separator}[^\n{separator}]*{_SUFFIX} *\n", re.M)
    start = 0
    while start < len(text):
        end = _line_end(text, start)
        if text.find('"', start, end) < 0:
            cells = text[start:end].split(delimiter)
        else:
            cells, end = [], start - 1
            while end < start or text[end : end + 1] == delimiter:
                match = cell_pattern.match(text, end + 1)
                assert match  # the second branch matches anything
                cell, is_quoted = match[0], match[1] is not None
                if is_quoted and "\n" in cell and holds_a_row.search(cell):
                    cell, is_quoted = cell.partition("\n")[0].partition(delimiter)[0], False
                if not is_quoted and delimiter in ",;" and cell.lstrip().startswith('"') and cell.count('"') % 2:
                    raise collector.error(number, 'a quote is not closed. Inside quotes, write a quotation mark as "".')
                cells.append(match[1].replace('""', '"') if is_quoted else cell)
                end += 1 + len(cell)
        while cells and not cells[-1].strip():
            cells.pop()
        yield number, cells
        number += text.count("\n", start, end) + 1
        start = end + 1


def _line_end(text: str, start: int) -> int:
    end = text.find("\n", start)
    return len(text) if end < 0 else end
