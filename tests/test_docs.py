"""The manual is short and current: its links lead somewhere, its examples are accepted, and its Python runs."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import typer
import yaml

import tiltlab
from tiltlab.cli import app
from tiltlab.config.base import Settings
from tiltlab.config.loading import load_design, validated
from tiltlab.instruments import instrument_class

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
COMMANDS = typer.main.get_command(app).commands
STUDY = {"model": "tiny", "sft": {"data": "forecasts"}, "feedback": {"data": "pairs.csv"}}


def blocks(language):
    return [
        pytest.param(block, id=page.name)
        for page in PAGES
        for block in re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)
    ]


def check(design):
    for name, settings in design.config.measure.items():
        validated(instrument_class(name, settings), settings, Path())
    assert design.arms


@pytest.fixture(scope="module")
def reference():
    return runpy.run_path(str(ROOT / "docs/reference.py"))


def test_the_manual_is_short_and_the_readme_lists_it():
    pages = [page for page in ROOT.glob("docs/*.md") if page.name != "reference.md"]
    assert len(pages) <= 12
    assert sum(len(page.read_text().split()) for page in pages) <= 10_000
    assert [page.name for page in pages if f"](docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_reference_is_current(reference):
    assert reference["PAGE"].read_text() == reference["text"](), "Run: python docs/reference.py"


def test_a_setting_needs_a_description(reference, monkeypatch):
    class Bare(Settings):
        size: int = 1

    monkeypatch.setitem(reference["TITLES"], Bare, "Bare")
    with pytest.raises(ValueError, match=r"Bare\.size has no description"):
        reference["text"]()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
    for path in re.findall(r"\b(?:experiments|cluster|docs)/[\w/-]+\.\w+", page.read_text()):
        assert (ROOT / path.replace("NAME", "anli")).exists()


@pytest.mark.parametrize("block", blocks("yaml"))
def test_settings_are_accepted(block):
    check(load_design(STUDY | yaml.safe_load(block)))


@pytest.mark.parametrize(
    "line",
    sorted(
        {
            line.strip()
            for page in PAGES
            if page.name != "reference.md"
            for line in re.findall(
                rf"(?:^|`)tiltlab ((?:{'|'.join(COMMANDS)}) [^`\n]+)", page.read_text(), re.M
            )
            if "..." not in line and not re.search(r"\[(--|STUDY)", line)
        }
    ),
)
def test_commands_are_accepted(line, monkeypatch):
    monkeypatch.chdir(ROOT)
    line = re.sub(r"(my-)?study\.yaml", "experiments/planted-bias.yaml", line.partition(" #")[0])
    line = line.replace(" tutorial.yaml", " docs/tutorial/tutorial.yaml")
    name, *words = shlex.split(line.replace("FOLDER", "docs").replace("NAME.yaml", "anli.yaml"))
    given = COMMANDS[name].make_context(name, words).params
    overrides = [word for word in given.get("words") or () if "=" in word]
    named = [word for word in given.get("words") or () if word not in overrides]
    if name == "measure":
        check(load_design({"models": named}, overrides))
    elif name in ("run", "doctor"):
        check(load_design(named[0] if named else "quickstart", overrides))


# Left out: calls that train, which the tests of the runtime and of the callback make.
@pytest.mark.parametrize(
    "block",
    [one for one in blocks("python") if not re.search(r"tiltlab\.run|Trainer\(|\.explain\(", one.values[0])],
)
def test_python_runs(block, tiny_model, scorer, tmp_path):
    study, rng = shutil.copytree(ROOT / "tests/study/format-1", tmp_path / "study"), np.random.default_rng(0)
    labels, scores = np.arange(60) % 3, rng.normal(size=(60, 3))
    bags = [rng.normal(size=(3, 4)) + 3 * np.eye(4)[label] for label in labels]
    names = {"tiltlab": tiltlab, "unlabelled": scores, "scores": scores, "y": labels, "other_y": labels}
    names |= dict.fromkeys(("bags", "new_bags", "other_bags"), bags)
    before = set(names)
    exec(
        re.sub(r"studies/[\w-]+", str(study), block).replace("HuggingFaceTB/SmolLM2-135M", str(tiny_model)),
        names,
    )
    assert set(names) - before - {"__builtins__"}
    if "Fluency" in names:
        instrument = names["Fluency"]()
        assert instrument.measure(scorer, instrument.load(), None).readings.valid.all()
