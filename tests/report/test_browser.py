"""Each kind of page, in Chromium."""

import csv
import io
import shutil
from collections import Counter
from xml.etree import ElementTree

import pandas as pd
import pytest
from axe_playwright_python.base import AXE_SCRIPT
from playwright.sync_api import sync_playwright

from tiltlab.report import write_report
from tiltlab.store.tables import RUN, SERIES
from tiltlab.wording import interval

from .kinds import KINDS

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PHONE, DESKTOP = 360, 900
"""Each about the narrowest that gets its layout."""
UNFOLD = "folds => folds.forEach(fold => fold.open = true)"
OVERFLOWING = """all => all
    .filter(one => one.getBoundingClientRect().right > innerWidth || one.scrollWidth > one.clientWidth + 1)
    .map(one => one.outerHTML.slice(0, 80))"""
SMALLEST_LABEL = """labels => Math.min(99, ...labels.map(
    one => parseFloat(getComputedStyle(one).fontSize) * one.ownerSVGElement.getScreenCTM().a))"""
SERIOUS = """async runOnly => (
    await axe.run({exclude: [".panels svg", ".frame"]}, {runOnly, resultTypes: ["violations"]})
).violations.filter(one => ["serious", "critical"].includes(one.impact)).map(one => [one.id, one.nodes[0].html])"""


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture(scope="module", params=KINDS)
def study(request, browser, tmp_path_factory):
    write_report(study := KINDS[request.param](tmp_path_factory.mktemp(request.param)))
    return study


@pytest.fixture(scope="module")
def page(browser, study):
    """With its sections unfolded. In the end it must have asked for nothing and raised no complaint."""
    page, requests, complaints = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.goto(address := (study.store.root / "report.html").as_uri())
    page.eval_on_selector_all("#detail > details", UNFOLD)
    yield page
    page.close()
    assert (requests, complaints) == ([address], [])


def saved(page, button):
    with page.expect_download() as download:
        button.dispatch_event("click")
    return download.value.path().read_text(encoding="utf-8")


def test_it_is_accessible_in_light_and_in_dark(page):
    page.evaluate(AXE_SCRIPT)
    for width, scheme, rules in (
        (DESKTOP, "light", ["wcag2a", "wcag2aa"]),
        (PHONE, "dark", ["color-contrast"]),
    ):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate(SERIOUS, rules) == []
    ink = "getComputedStyle(document.querySelector('{}')).{}"
    assert page.evaluate(ink.format('.panels text[style*="700"]', "fill")) == page.evaluate(
        ink.format("h1", "color")
    )


def test_nothing_overflows_and_figures_stay_legible(page):
    page.eval_on_selector_all("details", UNFOLD)
    for width in (PHONE, DESKTOP):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.eval_on_selector_all("html, table, th, td, pre, .panels, .legend", OVERFLOWING) == []
        assert page.eval_on_selector_all(".panels text", SMALLEST_LABEL) >= 9


def test_users_text_stays_text(page, study):
    assert page.inner_text("h1") == study.manifest.name
    ids = Counter(page.eval_on_selector_all("[id]", "all => all.map(one => one.id)"))
    assert "planted" not in ids and max(ids.values()) == 1


def test_figures_show_and_save_the_numbers_of_the_csv_files(page, study):
    files = {
        "change": "drift",
        "kl": "drift",
        "reading": "metrics",
        "contrast": "contrasts",
        "breakdown": "metrics",
    }
    figures = [(page.locator(f"figure[id$='-{view}']").first, file) for view, file in files.items()]
    figures = [(figure, file) for figure, file in figures if figure.count()]
    assert figures
    for figure, file in figures:
        text = saved(page, figure.get_by_text("Save data"))
        assert not any(cell.startswith("=") for row in csv.reader(io.StringIO(text)) for cell in row)
        rows, table = (
            pd.read_csv(one, dtype={"slice": str})
            for one in (io.StringIO(text), study.store.root / f"{file}.csv")
        )
        same = rows[[*RUN, "checkpoint", *SERIES]].merge(table)
        pd.testing.assert_frame_equal(rows[["value", "low", "high"]], same[["value", "low", "high"]])
        tips = " ".join(figure.locator(".panels title").all_text_contents())
        assert all(f": {interval(row.value, row.low, row.high)}" in tips for row in same.itertuples())
    drawing = ElementTree.fromstring(saved(page, figure.get_by_text("Save figure")))
    assert set(figure.locator("text").all_text_contents()) == {
        text.text for text in drawing.iterfind(".//{*}text")
    }


def test_it_reads_without_scripts_and_gives_each_reason_in_plain_sight(browser, study):
    with browser.new_context(java_script_enabled=False) as context:
        (page := context.new_page()).goto((study.store.root / "report.html").as_uri())
        assert page.locator("#conclusion p").all_inner_texts() == study.conclusion
        assert page.locator("table").first.is_visible() and not page.locator("button").first.is_visible()
        page.get_by_text("Findings in full").click()
        shown = page.inner_text("main")
    assert all(finding.text in shown and finding.command in shown for finding in study.findings)
