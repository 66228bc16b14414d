"""The tables for a terminal and as Markdown, LaTeX, CSV and JSON. Names are escaped for each format."""

import math
import re
from typing import Any

from captionrl.runtime.progress import printable
from experiments.report.method import what_was_run
from experiments.report.results import MAIN, Comparison, Results, RowResult
from experiments.report.sheets import headline, sheets, with_short_verdicts
from experiments.tables import csv_bytes, table

# Punctuation with a meaning, what would become a link or an emoji, and what would start a list.
_MARKDOWN_MARKS = re.compile(r"[\\`*_\[\]<>|~&$#@]|:(?=\S)|(?<=www)\.|^[-+]")
# pdfLaTeX stops at these outside a formula, and names such as "γ=15" are likely.
_LATEX_SYMBOLS = {
    "αβγδεζηθικλμ": "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu",
    "νξπρστυφχψω": "nu xi pi rho sigma tau upsilon varphi chi psi omega",
    "ΓΔΘΛΞΠΣΦΨΩ": "Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega",
    "≤≥≠≈∞": "leq geq neq approx infty",
}
_LATEX_SPELLINGS = {
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    **{mark: f"{{{mark}}}" for mark in '[]*"'},  # after a line's \\, the first three would be its arguments
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    **{
        symbol: f"$\\{name}$"
        for symbols, names in _LATEX_SYMBOLS.items()
        for symbol, name in zip(symbols, names.split(), strict=True)
    },
    "−": "$-$",
}
_LATEX_LIGATURES = re.compile(r"([-',])(?=\1)")
_LATEX_PREAMBLE = r"\usepackage[T1]{fontenc} \usepackage{booktabs,graphicx}"
_LATEX_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}"  # shrinks, and never enlarges


def as_text(results: Results) -> str:
    parts = [results.subject.title]
    for sheet in sheets(results):
        left = [column for column, heading in enumerate(sheet.columns) if heading in sheet.text]
        parts.append(f"{sheet.caption}\n{table(sheet.spelt(_one_line), left)}")
    return "\n\n".join([*parts, "\n".join([headline(results), *results.notes()])])


def as_markdown(results: Results) -> str:
    parts = [f"## {markdown_text(results.subject.title)}", headline(results)]
    for sheet in sheets(results):
        rule = ["---" if heading in sheet.text else "--:" for heading in sheet.columns]
        headings, *body = sheet.spelt(markdown_text)
        lines = (f"| {' | '.join(line)} |" for line in [headings, rule, *body])
        parts += [markdown_text(sheet.caption), "\n".join(lines)]
    notes = "\n".join(f"- {markdown_text(note)}" for note in results.notes())
    method = "\n".join(f"- {markdown_text(line)}" for line in what_was_run(results))
    return "\n\n".join(filter(None, [*parts, notes, "### What was run", method])) + "\n"


def as_latex(results: Results) -> str:
    lines = [f"% Needs {_LATEX_PREAMBLE}"]
    for number, sheet in enumerate(map(with_short_verdicts, sheets(results))):
        caption = " ".join([sheet.caption, *(() if number else results.notes())])
        cells = sheet.spelt(latex_text, lambda number: number.replace("-", "$-$"))
        heading, *rows = (" & ".join(line) + r" \\" for line in cells)
        alignment = "".join("l" if name in sheet.text else "r" for name in sheet.columns)
        lines += [r"\begin{table*}", rf"\caption{{{latex_text(caption)}}}"]
        lines += [r"\smallskip\centering\footnotesize\setlength{\tabcolsep}{4pt}", _LATEX_FIT + "{%"]
        lines += [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", heading, r"\midrule", *rows]
        lines += [r"\bottomrule", r"\end{tabular}}", r"\end{table*}"]
    return "\n".join(lines) + "\n"


def as_csv(results: Results) -> bytes:
    """One line for each row and control, with the numbers in full."""
    lines: list[dict[str, Any]] = []
    scored = {row.name: row for row in results.rows}
    for entry in results.subject.entries:
        row = scored.get(entry.name)
        fields: dict[str, Any] = {"row": entry.name, "seeds": len(entry.runs), f"paper's {MAIN}": entry.published}
        if row:
            fields |= {"steps": row.steps, **_mean_scores(row)}
        lines += [fields | _flat(comparison) for comparison in results.comparisons if comparison.row is row] or [fields]
    headings = list(dict.fromkeys(heading for line in lines for heading in line))
    return csv_bytes([headings, *([line.get(heading) for heading in headings] for line in lines)])


def as_json_value(results: Results) -> dict[str, Any]:
    scored, rows = {row.name: row for row in results.rows}, []
    for entry in results.subject.entries:
        row = scored.get(entry.name)
        runs = [
            {"seed": seed, "dir": str(run.stage.folder.path.absolute()), "scores": run.scores}
            for seed, run in (row.runs.items() if row else ())
        ]
        fields = {"name": entry.name, "steps": row and row.steps, "scores": row and _mean_scores(row), "runs": runs}
        rows.append(fields | {"published": entry.published, "missing": entry.missing})
    comparisons = [
        {"row": comparison.row.name, "control": comparison.control.name, "seeds": comparison.intervals[MAIN].seeds}
        | {"equal_steps": comparison.equal_steps, "verdict": comparison.verdict()}
        | {name: _bounds(comparison, name) for name in comparison.intervals}
        for comparison in results.comparisons
    ]
    about = {"title": results.subject.title, "split": results.subject.split, "images": len(results.images)}
    return about | {
        "rows": rows,
        "comparisons": comparisons,
        "notes": list(results.notes()),
        "method": what_was_run(results),
    }


def markdown_text(text: str) -> str:
    escaped = _MARKDOWN_MARKS.sub(r"\\\g<0>", _one_line(text))
    return re.sub(r"^(\d+)([.)])(?= )", r"\1\\\2", escaped)


def latex_text(text: str) -> str:
    return _LATEX_LIGATURES.sub(r"\1{}", _one_line(text).translate(str.maketrans(_LATEX_SPELLINGS)))


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def _mean_scores(row: RowResult) -> dict[str, float]:
    return {name: row.mean(name) for name in row.first.scores}


def _bounds(comparison: Comparison, metric: str) -> dict[str, float | None]:
    interval = comparison.intervals[metric]
    values = {"difference": interval.difference, "low": interval.low, "high": interval.high}
    values["corrected_p"] = comparison.corrected_p[metric]
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


def _flat(comparison: Comparison) -> dict[str, Any]:
    bounds = {
        f"{name} {part}": value for name in comparison.intervals for part, value in _bounds(comparison, name).items()
    }
    fields = {"control": comparison.control.name, "control's steps": comparison.control.steps}
    return fields | bounds | {"paper's difference": comparison.published, "verdict": comparison.verdict()}
