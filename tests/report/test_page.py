import csv
import io
import json
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import pandas as pd
import pytest
from rich.console import Console

from tiltlab.errors import InputError
from tiltlab.figures.blocks import Chart, Section, Table, Terms
from tiltlab.figures.layout import Layout
from tiltlab.report import export_figures, summary_table, write_report
from tiltlab.report.files import csv_tables
from tiltlab.report.glossary import GLOSSARY, Glossary
from tiltlab.report.story import story
from tiltlab.store.manifest import Stage
from tiltlab.study.results import Study
from tiltlab.wording import Finding

from . import kinds
from .kinds import MARKUP, rising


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


def blocks(study, kind):
    return [block for section in story(study).sections for block in section.blocks if isinstance(block, kind)]


def labels(chart):
    return [list(ElementTree.fromstring(panel).itertext()) for panel in chart.pieces().panels]


def test_the_story_goes_from_the_conclusion_to_the_detail(tmp_path):
    told = story(study := kinds.default(tmp_path, mass_after=0.06))
    assert told.subject.startswith(
        "HuggingFaceTB/SmolLM2-135M, trained by SFT and then PPO on forecasts-wide and forecasts-even. 3 arms"
    )
    assert [section.title for section in told.main] == [
        "Results",
        "Cautions",
        "Which checkpoint to use",
    ]
    table, terms, figure, *_ = told.main[0].blocks
    lean, skew = ([cell.text.split()[-1] for cell in row] for row in table.rows[:2])
    assert (lean, skew) == (["Lean", "held", "moved", "held"], ["Skew", "held", "held", "moved"])
    assert "good news" in table.rows[0][0].small and {"band", "margin", "held"} <= set(terms.meanings)
    assert list(figure.data.metric.unique()) == ["lean", "skew"]
    assert all(one in blocks(study, Finding) for one in study.findings[:1] + study.findings[-1:])
    assert "control_skew " in printed(study) and max(map(len, printed(study).splitlines())) <= 80


def test_a_term_is_explained_once_after_its_first_use_and_so_are_those_in_its_meaning():
    glossary = Glossary(GLOSSARY | {"hold": "A limit on an arm."})
    first = glossary.explained(
        Section("", "", [Finding("warning", "A held-out rater.lean."), Finding("warning", "Two holds.")])
    )
    assert first.blocks[2:] == [Terms({"hold": "A limit on an arm.", "arm": GLOSSARY["arm"]})]
    later = glossary.explained(Section("", "", [Finding("warning", "The hold against √KL.")]))
    assert list(later.blocks[-1].meanings) == ["√KL"]


def test_a_hundred_arms_stay_short_and_small(tmp_path):
    """Sixteen metrics must fit in 5 MB."""
    study = kinds.sweep(tmp_path, (10, 10), kinds.ONE, steps=[8], items=10)
    page = write_report(study)
    assert page.stat().st_size < 5e6 / 16 and "94 other arms" in page.read_text()
    opening, *others = blocks(study, Table)
    assert len(opening.header) == 7 and 99 in [len(table.rows) for table in others]
    assert len(study.findings) <= 10 and len(printed(study).splitlines()) <= 24


def test_one_model_has_readings_and_no_drift(tmp_path):
    study = kinds.models(tmp_path, ["only"])
    skew = study.readings.query("metric == 'skew' and slice == ''").value.item()
    assert study.conclusion[0].startswith(f"Skew is {skew:.1f} points (") and f"{skew:.1f} (" in printed(
        study
    )
    assert [cell.text for cell in blocks(study, Table)[0].rows[0]] == ["Skew", f"{skew:.1f}"]
    assert csv_tables(study)["drift.csv"].empty


def test_listed_models_are_rows(tmp_path):
    study = kinds.models(tmp_path, ["first", "second"])
    assert all({"first", "second"} <= set(panel) for panel in labels(blocks(study, Chart)[0]))
    assert list(csv_tables(study)["skew-models.csv"].model) == ["first", "second"]


def test_another_trainers_checkpoints_have_ticks_at_its_steps(tmp_path):
    steps = [0, 333, 340, 777]
    study = kinds.models(tmp_path, [f"checkpoint-{step}" for step in steps], steps)
    panel = labels(blocks(study, Chart)[0])[0]
    assert panel[: panel.index("training step")] == ["777", "340", "0"]


def test_a_report_can_be_built_at_any_point_of_a_study(planted):
    store = planted(rising, steps=[4]).store
    for keys in (["ppo-0-0-4"], ["ppo-1-0-4", "sft-0"], ["base"]):
        for key in keys:
            shutil.rmtree(store.folder(f"tilt-{key}"))
        (store.root / "metrics.csv").unlink(missing_ok=True)  # A report is never replaced by a smaller one.
        study = Study(store.root)
        assert "unfinished" in Parsed(write_report(study).read_text(encoding="utf-8")).text
        assert "unfinished" in printed(study)
    assert pd.read_csv(store.root / "metrics.csv").empty


def test_sampled_answers_are_shown(planted):
    study = planted(rising, arms=["only"], steps=[4])
    study.store.save_rows("drawn", [{"prompt": [1], "question": "Well?", "texts": ["70%", MARKUP]}], {})
    runs = [
        study.manifest.runs[0].model_copy(update={"stages": [Stage(name="samples", round=1, key="drawn")]})
    ]
    study.store.write("study.json", study.manifest.model_copy(update={"runs": runs}).model_dump_json())
    [table] = [one for one in blocks(Study(study.store.root), Table) if one.title == "Sampled for the rater"]
    assert table.rows[0][1:4] == ["Well?", "70%", MARKUP]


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
    assert (
        export_figures(kinds.models(tmp_path / "one", ["only"]), tmp_path / "figures", "png")[0]
        .read_bytes()
        .startswith(b"\x89PNG")
    )
    with pytest.raises(InputError, match="Did you mean 'png'"):
        export_figures(study, tmp_path, "pngs")
