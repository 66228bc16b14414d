"""CSV, TSV and Kaggle's caption files, with or without a header."""

import re
from collections.abc import Iterator
from itertools import dropwhile, islice
from pathlib import Path

from captionrl.errors import UserError
from captionrl.images.loading import is_image_name
from datamodules.annotations.columns import Columns
from datamodules.annotations.entries import IMAGE_SUFFIX, Annotations, Collector, NotAnnotationsError, quote, read_text
from datamodules.annotations.headerless import guess_columns
from datamodules.annotations.table_rows import HEADER_WITHIN_LINES, add_rows, columns_if_header, is_comment
from datamodules.annotations.token_files import CAPTION_NUMBER, FIRST_TOKEN_LINE, read_tokens

_DELIMITERS = "\t,;|"
_BARE_ROW = re.compile(rf'"?[^{_DELIMITERS}]{{1,500}}{IMAGE_SUFFIX}(?:{CAPTION_NUMBER})?"? *([{_DELIMITERS}])')
_FIRST_SPACE = re.compile(r"^ *(\S+?):? +", re.MULTILINE)  # also for `dog.jpg: A dog.`


def read_table(path: Path, guess: bool = True) -> Annotations:
    """With `guess`, also reads a table without a header. Notes or lists of labels may be mistaken for one."""
    text = read_text(path)
    try:
        return _read_known_table(path, text)
    except NotAnnotationsError:
        if guess and (annotations := _read_by_contents(path, text)):
            return annotations
        raise


def _read_known_table(path: Path, text: str) -> Annotations:
    """Skips titles and notes until a line is a header, or is itself an image with its caption."""
    collector = Collector(path, "line")
    start, above = 0, (1, "")
    for number, line in enumerate(text.split("\n", HEADER_WITHIN_LINES)[:HEADER_WITHIN_LINES], 1):
        if FIRST_TOKEN_LINE.match(line):
            return read_tokens(collector, text[start:], number)
        if bare := _BARE_ROW.match(line):
            delimiter = bare[1]
            # With more cells, or under a header such as `image,label`, nothing says that these are captions.
            if len(_cells(collector, above[1], delimiter)) > 1:
                raise _no_header(path, *above)
            if len(_cells(collector, line, delimiter)) != 2:
                raise _no_header(path, number, line)
            return _read_rows(collector, text[start:], number, delimiter, ["image", "caption"], Columns(0, (1,)))
        start += len(line) + 1
        for delimiter in _DELIMITERS:
            header = _cells(collector, line[:10_000], delimiter)
            if columns := columns_if_header(collector, number, header):
                return _read_rows(collector, text[start:], number + 1, delimiter, header, columns)
        if line.strip() and not line.startswith("#"):
            above = (number, line)
    raise _no_header(path, 1, text[:200].partition("\n")[0])


def _read_by_contents(path: Path, text: str) -> Annotations | None:
    collector = Collector(path, "line")
    for separator in _DELIMITERS + " ":
        if separator == " " and "\t" in text:
            break
        table, delimiter = (_FIRST_SPACE.sub("\\1\t", text), "\t") if separator == " " else (text, separator)
        rows = (row for row in _rows(collector, table, delimiter, 1) if row[1] and not row[1][0].startswith("#"))
        try:
            # A title above the table has one cell.
            first_rows = list(dropwhile(lambda row: len(row[1]) < 2, islice(rows, HEADER_WITHIN_LINES)))
        except UserError:  # the quotes do not fit this delimiter
            continue
        sample = [_with_prose_joined(cells) if separator in ",;" else cells for _, cells in first_rows]
        if columns := guess_columns(sample, needs_digits=separator not in "\t|"):
            header = [f"column {index}" for index in range(1, len(sample[0]) + 1)]
            first_line = first_rows[0][0]
            body = table.split("\n", first_line - 1)[-1]
            return _read_rows(collector, body, first_line, delimiter, header, columns)
    return None


def _with_prose_joined(cells: list[str]) -> list[str]:
    """Joins a caption that was cut at its own commas, so that `id,A dog, running` has two cells."""
    return [cells[0], "".join(cells[1:])] if cells[2:] and all(cell.startswith(" ") for cell in cells[2:]) else cells


def _no_header(path: Path, number: int, line: str) -> NotAnnotationsError:
    return NotAnnotationsError(
        f"{path}, line {number}: expected a header with the columns 'image' and 'caption', but found {quote(line)}."
    )


def _read_rows(
    collector: Collector, text: str, first_line: int, delimiter: str, header: list[str], columns: Columns
) -> Annotations:
    rows = (
        (
            number,
            cells
            if len(cells) == len(header)
            else _fit_to_header(collector, number, cells, delimiter, header, columns),
        )
        for number, cells in _rows(collector, text, delimiter, first_line)
        if cells and not is_comment(cells, columns)
    )
    add_rows(collector, rows, header, columns)
    return collector.finish("TSV" if delimiter == "\t" else "CSV")


def _fit_to_header(
    collector: Collector, number: int, cells: list[str], delimiter: str, header: list[str], columns: Columns
) -> list[str]:
    """Repairs a row with too many or too few cells, if it can be read in only one way."""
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


def _cells(collector: Collector, line: str, delimiter: str) -> list[str]:
    """The cells of a line that may be no row at all."""
    try:
        return [cell for _, cells in _rows(collector, line, delimiter, 1) for cell in cells]
    except UserError:
        return line.split(delimiter)


def _rows(collector: Collector, text: str, delimiter: str, number: int) -> Iterator[tuple[int, list[str]]]:
    """Each row's line number and cells, without the empty cells at its end.

    The csv module will not do: captions that merely start with a quotation mark are common in files that quote
    nothing, and it would take the marks out of them or swallow the rows that follow.
    """
    separator = re.escape(delimiter)
    cell_pattern = re.compile(rf' *+"((?:[^"]++|"")*+)" *+(?={separator}|\n|\Z)|[^{separator}\n]*+')
    suffix = IMAGE_SUFFIX
    holds_a_row = re.compile(rf"\n.*{suffix} *(?:{separator}|$)|{separator}[^\n{separator}]*{suffix} *\n", re.M)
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
