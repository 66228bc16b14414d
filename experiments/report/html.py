"""The HTML report. Jinja escapes every value, and a content security policy blocks requests and foreign scripts."""

import base64
import hashlib
from pathlib import Path

import jinja2

from captionrl.images.attention_picture import LEVEL_LABELS
from experiments.report.charts import curve_charts, difference_axis, sweep_charts
from experiments.report.gallery import make_gallery
from experiments.report.method import what_was_run
from experiments.report.results import MAIN, Results
from experiments.report.sheets import coverage, headline, score_sheet, signed

PARTS = Path(__file__).parent / "page"


def as_html(results: Results, gallery_size: int) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(PARTS),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["signed"] = lambda value: signed(value).replace("-", "−")
    script, gallery = (PARTS / "report.js").read_text("utf-8"), make_gallery(results, gallery_size)
    words = [word for card in gallery.cards for caption in card.captions for word in caption.words or ()]
    levels = sorted({level for word in words for level in word.attention}, reverse=True)
    return environment.get_template("report.html").render(
        results=results,
        place={row.name: number for number, row in enumerate(results.rows)},
        main=MAIN,
        headline=headline(results),
        coverage=coverage(results),
        scores=score_sheet(results),
        axes={metric: difference_axis(results, metric) for metric in results.metrics},
        charts=curve_charts(results),
        sweeps=sweep_charts(results),
        method=what_was_run(results),
        gallery=gallery,
        levels={level: LEVEL_LABELS.get(level, level) for level in levels},
        has_weights=any(word.weight is not None for word in words),
        style=(PARTS / "report.css").read_text("utf-8"),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
