"""Workbooks of Excel and LibreOffice."""

from pathlib import Path
from typing import Any

lazy import python_calamine

from captionrl.errors import UserError
from datamodules.annotations.columns import Columns, image_column
from datamodules.annotations.entries import (
    Annotations,
    Collector,
    NotAnnotationsError,
    first_few,
    quote,
    require_readable_size,
    split_of,
)
from datamodules.annotations.headerless import guess_columns
from datamodules.annotations.table_rows import HEADER_WITHIN_LINES, add_rows, columns_if_header, is_comment

SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")

type Rows = list[tuple[int, list[str]]]  # each with the number that the spreadsheet shows


def read_spreadsheet(path: Path, guess: bool = True) -> Annotations:
    """The one sheet that holds captions, or one sheet for each split."""
    sheets = _visible_sheets(path)
    found = {name: part for name, rows in sheets.items() if (part := _read_sheet(path, name, rows))}
    if not found and guess:
        found = {name: part for name, rows in sheets.items() if (part := _read_without_header(path, name, rows))}
    if not found:
        raise NotAnnotationsError(f"{path}: no sheet has a header with the columns 'image' and 'caption'.")
    for name in sorted(filter(split_of, sheets.keys() - found.keys())):
        raise UserError(f"{path}: the sheet {quote(name)} has no captions under the header 'image' and 'caption'.")
    whole, *others = found.values()
    if unread := [name for name in sheets if name not in found]:
        whole.notices.append(
            f"Passed over sheets of {path.name} that have no header for captions: {first_few(unread)}."
        )
    if not others:
        return whole
    if not all(map(split_of, found)):
        raise UserError(
            f"{path}: more than one sheet could hold the captions: {first_few(list(found))}. "
            "Keep one, or name them train, val and test."
        )
    for name, part in found.items():
        for entry in part.entries:
            if (split_of(name), entry.split) == ("test", "train"):
                raise UserError(f"{path}: a column of the sheet {quote(name)} says train. Remove that column.")
            entry.split = entry.split or split_of(name)
    for part in others:
        whole.entries += part.entries
        whole.notices += part.notices
    return whole


def _visible_sheets(path: Path) -> dict[str, Rows]:
    """Those that are not empty."""
    require_readable_size(path)
    has_merges = path.suffix.lower() != ".ods"  # the library cannot read them there
    try:
        with python_calamine.CalamineWorkbook.from_path(path) as workbook:
            visible = python_calamine.SheetVisibleEnum.Visible
            names = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == visible]
            return {name: rows for name in names if (rows := _rows(workbook.get_sheet_by_name(name), has_merges))}
    except python_calamine.CalamineError as error:
        raise UserError(f"{path}: cannot read this workbook ({error}). Save it again, without a password.") from error


def _rows(sheet: Any, has_merges: bool) -> Rows:
    """A merged cell counts in each of its rows, as when a name spans five captions. A header counts in each column."""
    table = [list(map(_text, row)) for row in sheet.to_python(skip_empty_area=False)]
    for (top, left), (bottom, right) in sheet.merged_cell_ranges if has_merges else ():
        if top >= len(table) or left >= len(table[top]):
            continue
        text = table[top][left]
        for row in filter(any, table[top + 1 : bottom + 1]):
            row[left] = text
        if image_column(table[top]) not in (None, left):
            table[top][left : right + 1] = [text] * len(table[top][left : right + 1])
    return [(number, cells) for number, cells in enumerate(table, 1) if any(cell.strip() for cell in cells)]


def _text(cell: object) -> str:
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)


def _read_sheet(path: Path, name: str, rows: Rows) -> Annotations | None:
    collector = Collector(path, f"sheet {quote(name)}, row")
    for index, (number, header) in enumerate(rows[:HEADER_WITHIN_LINES]):
        if columns := columns_if_header(collector, number, header):
            return _collect(collector, rows[index + 1 :], header, columns)
    return None


def _read_without_header(path: Path, name: str, rows: Rows) -> Annotations | None:
    columns = guess_columns([cells for _, cells in rows[:HEADER_WITHIN_LINES]], needs_digits=False)
    header = [f"column {index}" for index in range(1, len(rows[0][1]) + 1)]
    return _collect(Collector(path, f"sheet {quote(name)}, row"), rows, header, columns) if columns else None


def _collect(collector: Collector, rows: Rows, header: list[str], columns: Columns) -> Annotations | None:
    add_rows(collector, (row for row in rows if not is_comment(row[1], columns)), header, columns)
    return collector.finish("spreadsheet") if collector.entries else None
