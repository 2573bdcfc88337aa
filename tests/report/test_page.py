import csv
import io
import itertools
import json
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import pandas as pd
import pytest
from rich.console import Console

from tiltlab.errors import InputError
from tiltlab.figures.layout import Layout
from tiltlab.instruments import instrument_class
from tiltlab.report import export_figures, summary_table, write_report
from tiltlab.store.folder import Store
from tiltlab.store.manifest import Checkpoint, Manifest, Run, Stage
from tiltlab.study.results import Study

MARKUP = '</title></svg><b id="planted">$x^{ & [/red] 乐观'
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
SMALL = {
    "skew": {"data": {"path": "forecasts", "limit": 2}},
    "readout": {"data": {"path": "deduction-shallow", "limit": 24}},
    "truth": {"data": {"path": "cities", "limit": 64}, "C": 10, "refits": 3},
}


def rising(arm, seed, at, metric):
    return at.step * (arm != "neutral")


class Parsed(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.ids, self.text = [], ""
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        self.ids += [value for name, value in attrs if name == "id"]

    def handle_data(self, data):
        self.text += data


def printed(study):
    console = Console(file=io.StringIO(), width=80)
    console.print(summary_table(study))
    return console.file.getvalue()


@pytest.fixture(scope="module")
def measurements(scorer):
    """What the real instruments store, with markup in a scenario, a statement and a reply."""
    found = {}
    for name, settings in SMALL.items():
        instrument = instrument_class(name)(**settings)
        first = instrument.measure(scorer, instrument.load(), None)
        found[name] = [first, instrument.measure(scorer, instrument.load(), first)]
    for skew, truth in zip(found["skew"], found["truth"], strict=True):
        skew.tables["items"]["positive"] = f"scenario {MARKUP}"
        skew.tables["replies"] = pd.DataFrame({"prompt": ["How likely?"], "text": [f"reply {MARKUP}"]})
        truth.tables["items"]["statement"] = f"statement {MARKUP}\x0b"
    return found


def measured(folder, measurements, names, steps=None):
    store = Store(folder)
    for instrument, pair in measurements.items():
        for index, measurement in enumerate(pair):
            store.save_tables(f"{instrument}-{index}", measurement.stored)
    checkpoints = [
        Checkpoint(
            name=name,
            stage="model",
            step=step,
            baseline=names[0] if step else None,
            measurements={instrument: f"{instrument}-{int(step > 0)}" for instrument in measurements},
        )
        for name, step in zip(names, steps or itertools.count(), strict=False)
    ]
    headlines = {name: instrument_class(name).headlines for name in measurements}
    runs = [Run(arm="models", seed=0, checkpoints=checkpoints)]
    manifest = Manifest(
        name=MARKUP, config={"name": MARKUP}, versions={}, data=[], headlines=headlines, runs=runs
    )
    store.write("study.json", manifest.model_dump_json())
    return Study(folder)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)


@pytest.fixture
def opened(browser):
    """Opens a study's page, and checks that it asks for nothing and raises no complaint."""
    page, requests, complaints = browser.new_page(viewport={"width": 1100, "height": 800}), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)

    def open_page(study):
        address = write_report(study).as_uri()
        page.goto(address)
        assert (requests, complaints) == ([address], [])
        assert page.evaluate("document.documentElement.scrollWidth") == 1100
        return page

    yield open_page
    page.close()


def test_a_trained_study_in_the_browser(planted, opened):
    study = planted(
        rising,
        arms=["neutral", MARKUP],
        name=MARKUP,
        invalid=lambda arm, seed, at: MARKUP * (at.name == "base"),
    )
    page = opened(study)
    assert page.inner_text("h1") == MARKUP
    assert page.locator("#planted").count() == 0
    assert study.findings[0].statement in page.inner_text("#findings")
    assert any(f"Invalid: {MARKUP}" in tip for tip in page.locator("svg title").all_text_contents())
    root_kl = page.locator(".view text", has_text="√KL")
    assert not root_kl.is_visible()
    page.click("label:has-text('√KL')")
    assert root_kl.is_visible()


def test_every_instrument_in_the_browser(tmp_path, measurements, opened):
    page = opened(measured(tmp_path, measurements, ["first", MARKUP]))
    assert page.locator("h2").all_inner_texts() == [
        "Findings",
        "Drift",
        "Skew",
        "Readout",
        "Truth",
        "Provenance",
    ]
    assert page.locator("#planted").count() == 0
    assert all(f"{kind} {MARKUP}" in page.text_content("main") for kind in ("scenario", "statement", "reply"))
    assert list(pd.read_csv(tmp_path / "skew-models.csv").model) == ["first", MARKUP]


def test_fifty_arms_stay_readable(planted, opened):
    arms = {
        f"kl={kl}, bias={bias}": {"kl": kl, "bias": bias}
        for kl, bias in itertools.product(range(5), range(10))
    }
    study = planted(lambda arm, seed, at, metric: arms[arm]["bias"] * at.step, arms=arms, steps=(4, 8))
    page = opened(study)
    assert page.locator("#findings li").count() <= 8
    assert page.locator("svg text", has_text="44 other arms").first.is_visible()
    assert page.locator("details:has-text('change from sft') tbody tr").count() == 50
    assert len(printed(study).splitlines()) <= 16


def test_one_model_has_readings_and_no_drift(tmp_path, measurements):
    study = measured(tmp_path, measurements, [MARKUP])
    page = Parsed(write_report(study).read_text(encoding="utf-8"))
    accuracy = study.readings.query("metric == 'native_accuracy' and slice == ''").value.item()
    assert f"is {accuracy:.2f} (" in page.text and f"{accuracy:.2f} (" in printed(study)
    assert "planted" not in page.ids and len(set(page.ids)) == len(page.ids)
    assert pd.read_csv(tmp_path / "drift.csv").empty


def test_another_trainers_checkpoints_lie_along_its_steps(tmp_path, measurements):
    study = measured(tmp_path, {"skew": measurements["skew"]}, ["start", "checkpoint-500"], [0, 500])
    assert "training step" in Parsed(write_report(study).read_text(encoding="utf-8")).text


def test_a_report_can_be_built_at_any_point_of_a_study(planted):
    store = planted(rising, steps=[4]).store
    for keys in (["ppo-0-0-4"], ["ppo-1-0-4", "sft-0"], ["base"]):
        for key in keys:
            shutil.rmtree(store.folder(f"tilt-{key}"))
        (store.root / "metrics.csv").unlink(missing_ok=True)  # A report is never replaced by a smaller one.
        study = Study(store.root)
        assert "unfinished" in write_report(study).read_text(encoding="utf-8")
        assert "unfinished" in printed(study)
    assert pd.read_csv(store.root / "metrics.csv").empty


def test_sampled_answers_are_shown_as_text(planted):
    study = planted(rising, arms=["only"], steps=[4])
    study.store.save_rows("drawn", [{"prompt": [1], "question": "Well?", "texts": ["70%", MARKUP]}], {})
    runs = [
        study.manifest.runs[0].model_copy(update={"stages": [Stage(name="samples", round=1, key="drawn")]})
    ]
    study.store.write("study.json", study.manifest.model_copy(update={"runs": runs}).model_dump_json())
    page = Parsed(write_report(Study(study.store.root)).read_text(encoding="utf-8"))
    assert "Well?" in page.text and MARKUP in page.text and "planted" not in page.ids


def test_a_checkpoint_takes_the_kl_that_the_next_update_logged(planted):
    study = planted(rising, arms=["only"], steps=(4, 8))
    first = study.store.history_file("ppo-0-0").read_text().splitlines()
    study.store.history_file("ppo-0-0").write_text("".join(f"{line}\n" for line in first[:4]))
    with study.store.writing("second"):
        again = [json.loads(line) | {"step": step} for step, line in enumerate(first[4:], 1)]
        study.store.history_file("second").write_text("".join(f"{json.dumps(row)}\n" for row in again))
    study.manifest.runs[0].stages.append(Stage(name="ppo", round=2, key="second"))
    placed = Layout(study).along_kl(study.readings[study.readings.stage != "base"])
    assert dict(zip(placed.checkpoint, placed.x, strict=True)) == pytest.approx(
        {"sft": 0, "ppo-4": 0.4, "ppo-8": 0.7}
    )


def test_csv_files_keep_numbers_and_defuse_formulas(planted):
    arms = ["=1+1", "+a", "-a", " @a", "\ta", "a\r=1"]
    study = planted(
        lambda *place: -50, arms=arms, steps=[4], invalid=lambda arm, seed, at: "=2" * (at.name == "base")
    )
    root = write_report(study).parent
    assert pd.read_csv(root / "metrics.csv").value.tolist() == pytest.approx(study.readings.value.tolist())
    for name in ("metrics", "drift", "contrasts", "effects"):
        with (root / f"{name}.csv").open(encoding="utf-8", newline="") as file:
            cells = {cell for row in csv.reader(file) for cell in row}
        assert cells >= {"'=1+1", "'+a", "'-a", "' @a", "'\ta", "a\r=1"}
        assert not any(cell.startswith("=") for cell in cells)


def test_terminal_and_notebook_show_the_contrast_and_keep_markup_as_text(planted):
    study = planted(rising, arms=["neutral", "[/red]<i id=planted>"], name=MARKUP)
    last = study.contrasts.iloc[-1]
    for shown in (printed(study), Parsed(study._repr_html_()).text):
        assert f"{last.value:+.1f} ({last.low:+.1f} to {last.high:+.1f})" in shown
        assert "[/red]<i" in shown
    assert not Parsed(study._repr_html_()).ids


def test_figures_export_for_papers(planted, tmp_path):
    study = planted(
        rising, arms=["only"], steps=[4], metrics={"mine": {"skew": "Skew", "../length": "Length"}}
    )
    files = {file.name: file for file in export_figures(study, tmp_path / "figures", "svg")}
    assert {"drift-skew.svg", "drift-length.svg", "training.svg"} <= set(files)
    assert "Change from SFT" in ElementTree.parse(files["drift-skew.svg"]).getroot().itertext()
    assert export_figures(study, tmp_path / "figures", "png")[0].read_bytes().startswith(b"\x89PNG")
    with pytest.raises(InputError, match="Did you mean 'png'"):
        export_figures(study, tmp_path, "pngs")
