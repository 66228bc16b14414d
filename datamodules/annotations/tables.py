"""CSV, TSV, Kaggle's caption files and Flickr's token files."""

import ast
import json
import re
from collections.abc import Iterator
from pathlib import Path

from captionrl.errors import UserError
from captionrl.images import IMAGE_SUFFIXES, is_image_name
from datamodules.annotations.columns import AmbiguousColumnsError, Columns, find_columns
from datamodules.annotations.entries import Annotations, Collector, NotAnnotationsError, quote, read_text

_DELIMITERS = "\t,;|"
_HEADER_WITHIN_LINES = 50
_SUFFIX = "(?i:" + "|".join(map(re.escape, IMAGE_SUFFIXES)) + ")"
_TOKEN_LINE = re.compile(r"\s*+([^\t]{1,500}?)#\d+(?:\s+(.*)|$)")
_FIRST_TOKEN_LINE = re.compile(rf"\s*+[^\t,;|]{{1,500}}{_SUFFIX}#\d+\s")
_BARE_ROW = re.compile(rf'"?[^{_DELIMITERS}]{{1,500}}{_SUFFIX}(?:#\d+)?"? *([{_DELIMITERS}])')
_NAMES_A_FILE = re.compile(_SUFFIX)
_CAPTION_NUMBER = re.compile(r"#\d+$")


def read_table(path: Path) -> Annotations:
    """Passes over titles and notes until a line is a header, or is itself an image with its caption."""
    text = read_text(path)
    collector = Collector(path, "line")
    start, above = 0, (1, "")
    for number, line in enumerate(text.split("\n", _HEADER_WITHIN_LINES)[:_HEADER_WITHIN_LINES], 1):
        if _FIRST_TOKEN_LINE.match(line):
            return _read_tokens(collector, text[start:], number)
        if bare := _BARE_ROW.match(line):
            delimiter = bare[1]
            # With more cells, or under a header such as `image,label`, nothing says that these are captions.
            if len(_cells(collector, above[1], delimiter)) > 1:
                raise _no_header(path, *above)
            if len(_cells(collector, line, delimiter)) != 2:
                raise _no_header(path, number, line)
            return _read_rows(collector, text[start:], number, delimiter, ["image", "caption"], Columns(0, (1,), None))
        start += len(line) + 1
        for delimiter in _DELIMITERS:
            header = _cells(collector, line[:10_000], delimiter)
            try:
                columns = find_columns(header)
            except AmbiguousColumnsError as error:
                raise collector.error(number, str(error)) from error
            if columns:
                return _read_rows(collector, text[start:], number + 1, delimiter, header, columns)
        if line.strip() and not line.startswith("#"):
            above = (number, line)
    raise _no_header(path, 1, text[:200].partition("\n")[0])


def _no_header(path: Path, number: int, line: str) -> NotAnnotationsError:
    return NotAnnotationsError(
        f"{path}, line {number}: expected a header with the columns 'image' and 'caption', but found {quote(line)}."
    )


def _read_tokens(collector: Collector, text: str, first_line: int) -> Annotations:
    for number, line in enumerate(text.split("\n"), first_line):
        if token := _TOKEN_LINE.match(line):
            caption = (token[2] or "").strip()
            if "\t" in caption:
                raise collector.error(number, "found a tab after the caption. A token file has two columns.")
            collector.add(number, token[1], _unquoted(caption))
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
    image_title = header[columns.image].strip().lower()
    for number, cells in _rows(collector, text, delimiter, first_line):
        if not cells or (cells[0].startswith("#") and _is_comment(cells, columns)):
            continue
        if len(cells) != len(header):
            cells = _fitted(collector, number, cells, delimiter, header, columns)
        name = cells[columns.image].strip()
        if name.lstrip("\ufeff").lower() == image_title:  # the header again, where files were joined
            continue
        captions = [caption for place in columns.captions if cells[place] for caption in _listed(cells[place])] or [""]
        split = None if columns.split is None else cells[columns.split]
        collector.add(number, _CAPTION_NUMBER.sub("", name) if "#" in name else name, captions, split)
    # Among names of files, anything else is a total, a footnote or the rest of a broken line.
    strays = [entry for entry in collector.entries.values() if not _NAMES_A_FILE.search(entry.name)]
    if 0 < len(strays) < len(collector.entries) / 2:
        raise collector.error(strays[0].position, f"{quote(strays[0].name)} is not the name of an image file.")
    return collector.finish("TSV" if delimiter == "\t" else "CSV")


def _is_comment(cells: list[str], columns: Columns) -> bool:
    """A row that starts with `#` may also be a caption that starts with a hashtag."""
    name = cells[columns.image].strip() if columns.image < len(cells) else ""
    return not (is_image_name(name) or name.isdecimal()) and (columns.image == 0 or not name)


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
            except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
                continue
            if isinstance(value, list) and all(isinstance(item, str) for item in value):
                return value
    return [cell]


def _cells(collector: Collector, line: str, delimiter: str) -> list[str]:
    """The cells of a line that may be no row at all."""
    try:
        return [cell for _, cells in _rows(collector, line, delimiter, 1) for cell in cells]
    except UserError:
        return line.split(delimiter)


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
