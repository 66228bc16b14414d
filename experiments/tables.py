"""Rows as text for a terminal or a spreadsheet."""

import csv
import io
from collections.abc import Container, Iterable, Sequence

FORMULA_STARTS = ("=", "+", "-", "@")


def table(rows: Sequence[Sequence[object]], left: Container[int] = (0,)) -> str:
    """Columns are aligned to the right, but for those in `left`."""
    cells = [[f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    pads = [str.ljust if column in left else str.rjust for column in range(len(widths))]
    lines = ([pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)] for row in cells)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def csv_bytes(rows: Iterable[Iterable[object]]) -> bytes:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front. Numbers stay numbers."""

    def as_text(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(FORMULA_STARTS) else cell

    text = io.StringIO()
    csv.writer(text).writerows(map(as_text, row) for row in rows)
    return text.getvalue().encode("utf-8-sig", errors="backslashreplace")  # Excel needs the mark
