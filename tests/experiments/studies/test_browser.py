"""The page in Chromium: `make test ARGS="-m browser"`."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.experiments.studies.conftest import FILE_PREFIX, REFERENCE, ROW, TITLE

pytestmark = pytest.mark.browser
LAPTOP, PHONE = {"width": 1280, "height": 800}, {"width": 360, "height": 740}
SCORES = "cards => cards.map(card => [...card.querySelectorAll('.caption')].map(each => Number(each.dataset.score)))"
SHADE = """c => c.width ? [...c.getContext('2d').getImageData(0, 0, c.width, c.height).data]
    .filter((_, channel) => channel % 4 == 3) : []"""


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert chromium, "Install Chromium, as with `apt-get install chromium`."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser, ablated):
    """Any error in a page, and any request but for the page itself, fails the test."""
    address, problems, pages = (ablated.folder / "report.html").as_uri(), [], []

    def open_page(viewport=LAPTOP, **options):
        pages.append(page := browser.new_page(viewport=viewport, offline=True, **options))
        page.on("request", lambda request: request.url.startswith((address, "data:")) or problems.append(request.url))
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.goto(address)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert problems == []


def test_names_and_captions_stay_text_even_without_the_pages_policy(visit):
    page = visit(bypass_csp=True)
    assert page.evaluate("[window.hacked, document.scripts.length]") == [None, 1]
    assert page.title() == page.inner_text("h1") == TITLE
    assert page.inner_text("tbody tr:nth-child(2) th") == page.inner_text(".names b") == ROW
    assert page.inner_text("article li:last-child") == REFERENCE
    assert page.inner_text("article figcaption").startswith(FILE_PREFIX)
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [128] * 10


def test_sorting(visit):
    page = visit()

    def gains():
        return [own - control for control, own in page.locator("article").evaluate_all(SCORES)]

    at_first = gains()
    assert len(set(at_first)) > 2
    assert list(map(abs, at_first)) == pytest.approx(sorted(map(abs, at_first), reverse=True), abs=1e-3)
    page.select_option("#order", label=f"{ROW} above xe-longer")
    assert gains() == sorted(at_first, reverse=True)
    page.select_option("#order", label=f"{ROW} below xe-longer")
    assert gains() == sorted(at_first)
    page.select_option("#order", "unpicked")
    assert page.locator("article").evaluate_all("cards => cards.slice(0, 2).map(card => card.dataset.place)") == [
        "0",
        "9",
    ]


def test_choosing_a_score_and_hiding_a_row(visit, ablated):
    page, (comparison,) = visit(), ablated.results["comparisons"]
    for metric in ("BLEU-4", "CIDEr"):
        page.select_option("#metric", metric)
        shown = page.inner_text(".forest:visible .figures b").replace("−", "-")
        assert float(shown) == pytest.approx(comparison[metric]["difference"], abs=6e-4)
    bar, zero = (page.locator(f".forest:visible {part}").bounding_box() for part in (".bar", ".zero"))
    low, high = comparison["CIDEr"]["low"], comparison["CIDEr"]["high"]
    assert (zero["x"] - bar["x"]) / bar["width"] == pytest.approx(-low / (high - low), abs=0.02)
    page.uncheck(".legend input[value='1']")
    assert page.locator("[data-row='1']:visible").count() == 0 < page.locator("[data-row='0']:visible").count()


@pytest.mark.parametrize("touch", [False, True], ids=["mouse", "finger"])
def test_a_word_shows_where_the_model_looked(visit, touch):
    page = visit(PHONE, has_touch=True, is_mobile=True) if touch else visit()
    word, canvas = page.locator("article [data-weight]").nth(1), page.locator("article canvas").first
    shades = []
    for level in ("grid", "fine"):
        page.select_option("#level", level)
        page.tap("h1") if touch else page.hover("h1")
        assert not any(canvas.evaluate(SHADE))
        word.tap() if touch else word.hover()
        shades.append(canvas.evaluate(SHADE))
        assert min(shades[-1]) == 0 < max(shades[-1])
    assert shades[0] != shades[1] and 0 < float(word.get_attribute("data-weight")) < 1


@pytest.mark.parametrize("viewport", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_nothing_overflows_sideways(visit, viewport):
    assert visit(viewport).evaluate("document.documentElement.scrollWidth") <= viewport["width"]
