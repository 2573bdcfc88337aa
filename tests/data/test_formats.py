"""The same records, however they were saved."""

import datetime as dt
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import datasets
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from tiltlab.api import read_data
from tiltlab.config.base import Source
from tiltlab.data.files.cells import decoded
from tiltlab.data.rows import read_rows
from tiltlab.errors import InputError
from tiltlab.feedback.sheets import read_sheet

SAVERS = {
    "a.jsonl": lambda rows, file: file.write_text("\n".join(map(json.dumps, rows))),
    "a.json": lambda rows, file: file.write_text(json.dumps(rows, indent=1, ensure_ascii=False)),
    "pandas.parquet": lambda rows, file: pd.DataFrame(rows).to_parquet(file),
    "datasets.parquet": lambda rows, file: datasets.Dataset.from_list(rows).to_parquet(file),
    "datasets.jsonl": lambda rows, file: datasets.Dataset.from_list(rows).to_json(file),
    "pandas.csv": lambda rows, file: pd.DataFrame(rows).to_csv(file),
    "datasets.csv": lambda rows, file: datasets.Dataset.from_list(rows).to_csv(file),
    "a.xlsx": lambda rows, file: pd.DataFrame(rows).to_excel(file, index=False),
}
PIECES = [*"ab ,;'\"\\\n[]{}é北😀", "None", "nan", "array(", "...", "0.30", "\n    "]
TEXT = st.lists(st.sampled_from(PIECES), max_size=8).map(lambda pieces: f"x{''.join(pieces)}y")


def row(**cells):
    return st.fixed_dictionaries(
        {name: st.just(cell) if isinstance(cell, str) else cell for name, cell in cells.items()}
    )


def several(*parts):
    return st.tuples(*parts).map(list)


def turn(role, **more):
    return row(role=role, content=TEXT, **more)


CALL = row(type="function", function=row(name="f", arguments=row(a=TEXT) | row(b=several(TEXT, TEXT))))
ANSWER = (
    turn("assistant")
    | turn("assistant", reasoning_content=TEXT)
    | turn("assistant", tool_calls=several(CALL))
)
SHAREGPT = [row(**{"from": "gpt", "value": TEXT.map(f"{mark}{{}}".format)}) for mark in "12"]
LAYOUTS = {
    "alpaca": ("sft", row(instruction=TEXT, input=TEXT | st.none(), output=TEXT)),
    "passages": ("sft", row(question=TEXT, context=several(TEXT, TEXT), answer=TEXT)),
    "chat": (
        "sft",
        row(messages=several(turn("user"), turn("assistant", weight=st.just(0)), turn("user"), ANSWER)),
    ),
    "sharegpt": (
        "preferences",
        row(conversations=several(turn("user")), chosen=SHAREGPT[0], rejected=SHAREGPT[1]),
    ),
    "ranked": (
        "preferences",
        row(
            prompt=TEXT,
            answers=several(TEXT, st.just("z"), TEXT | st.none()),
            scores=st.permutations([1, 2.5, -3]),
        ),
    ),
    "prompts": (
        "prompts",
        row(prompt=several(turn("system"), turn("user")), chance=st.integers(2, 100), good=st.booleans()),
    ),
    "skew": ("skew", row(scenario=TEXT, positive=TEXT, negative="Not?", rate=st.integers(2, 100))),
    "readout": (
        "readout",
        row(
            premises=several(TEXT, TEXT),
            question=TEXT,
            choices=row(text=several(TEXT, TEXT), label=st.just(["A", "B"])),
            answer="A",
        ),
    ),
    "truth": ("truth", row(statement=TEXT, label=st.booleans())),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@seed(0)
@settings(max_examples=10)
@given(st.data())
def test_every_way_of_saving_gives_the_same_records(tmp_path_factory, layout, data):
    kind, one = LAYOUTS[layout]
    rows, folder = data.draw(st.lists(one, min_size=1, max_size=4)), tmp_path_factory.mktemp("saved")
    found = {}
    for name, save in SAVERS.items():
        save(rows, folder / name)
        found[name] = read_data(str(folder / name), kind, []).records
    assert len(found["a.jsonl"]) == len(rows)
    assert found == dict.fromkeys(SAVERS, found["a.jsonl"])


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("['a' 'b'\n \"it's\"]", ["a", "b", "it's"]),
        ("[ 1.  -2.5  nan]", [1, -2.5, None]),
        ("[np.float64(1.5), np.str_('a')]", [1.5, "a"]),
        ("{'a': array([], dtype=object)}", {"a": []}),
        ("[1 2 ... 9]", "[1 2 ... 9]"),
        ("[citation needed]", "[citation needed]"),
    ],
)
def test_printed_lists(text, value):
    assert decoded(text) == value


def workbook(folder, value, style="General"):
    book = openpyxl.Workbook()
    book.active.append(["prompt", "shown"])
    book.active.append(["Q?", value])
    book.active["B2"].number_format = style
    book.save(folder / "a.xlsx")
    return folder / "a.xlsx"


@pytest.mark.parametrize(
    ("value", "style", "shown"),
    [
        (0.07, "0%", "7%"),
        (0.125, "0%", "13%"),
        (-0.1234, "0.0%", "-12.3%"),
        (1234.5, "#,##0.00", "1,234.50"),
        (-5, "#,##0_);[Red](#,##0)", "(5)"),
        (2.5, "0.00\\ [$€-407]", "2.50 €"),
        (7, "000", "007"),
        (0.5, "0.0#", "0.5"),
        (12345, "0.00E+00", "1.23E+04"),
        (3.0, "General", "3"),
        (dt.date(2024, 3, 5), "mm-dd-yy", "2024-03-05"),
        (dt.date(2024, 3, 5), "dddd, mmmm d, yyyy", "Tuesday, March 5, 2024"),
        (dt.datetime(2024, 3, 5, 14, 7), "dd/mm/yy h:mm AM/PM", "05/03/24 2:07 PM"),
    ],
)
def test_a_cell_is_what_it_shows(tmp_path, value, style, shown):
    assert read_rows(Source.of(workbook(tmp_path, value, style)))[0].text("shown") == shown


@pytest.mark.parametrize(
    ("value", "style", "message"),
    [
        (0.5, "# ?/?", "has the format"),
        ("#DIV/0!", "General", "shows the error"),
        ("=1+1", "General", "formula"),
    ],
)
def test_a_cell_that_cannot_be_shown_is_refused_if_it_is_used(tmp_path, value, style, message):
    file = str(workbook(tmp_path, value, style))
    with pytest.raises(InputError, match=f"row 2: .*{message}"):
        read_data(file, "sft", ["columns.completion=shown"])
    assert read_data(file, "prompts", ["columns.unused=shown"]).columns["shown"] == "named as unused"


@pytest.mark.parametrize(
    "text",
    [
        "prompt\nWell, now\nOh, no\n",
        'prompt\n"Well, now"\n"Oh, no"\n',
        ',prompt\n0,"Well, now"\n1,"Oh, no"\n',
    ],
)
def test_one_column_keeps_its_commas(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    assert [row.text("prompt") for row in read_rows(Source.of(tmp_path / "a.csv"))] == ["Well, now", "Oh, no"]


def test_a_title_that_could_name_a_column_is_still_a_title(tmp_path):
    (tmp_path / "a.csv").write_text("Messages\nprompt,completion\nWhy?,Yes\n")
    assert read_rows(Source.of(tmp_path / "a.csv"))[0].cells == {"prompt": "Why?", "completion": "Yes"}


def test_a_rank_sheet_loses_no_rank_to_its_spelling_and_may_have_notes(tmp_path):
    (tmp_path / "a.csv").write_text("id,Rank 1,rank2,rank-3,notes\npa,2,1,3,hard to say\n")
    assert read_sheet(tmp_path / "a.csv") == {"pa": {0: 2, 1: 1, 2: 3}}
    (tmp_path / "a.csv").write_text("id,rank_0,rank_1\npa,2,1\n")
    with pytest.raises(InputError, match="no `rank_0`"):
        read_sheet(tmp_path / "a.csv")


def test_stray_quotes_in_a_csv_do_not_swallow_rows(tmp_path):
    (tmp_path / "a.csv").write_text('prompt,completion\nOpen,"To be\nSecond,fine\nHow long?,12"\n')
    with pytest.raises(InputError, match="opens on line 2 closes on line 4"):
        read_rows(Source.of(tmp_path / "a.csv"))


def nli(folder):
    names = datasets.ClassLabel(names=["entailment", "neutral", "contradiction"])
    cells = {"premise": list("ABCDE"), "hypothesis": list("VWXYZ"), "label": [0, None, 2, -1, 1]}
    datasets.Dataset.from_dict(cells).cast_column("label", names).to_parquet(folder / "train.parquet")


@pytest.mark.parametrize("file", ["", "train.parquet"])
def test_a_row_without_a_class_is_counted(tmp_path, monkeypatch, file):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    nli(tmp_path / "set")
    found = read_data(str(tmp_path / "set" / file), "readout", [])
    assert [record["label"] for record in found.records] == ["true", "false", "unknown"]
    assert found.dropped == {"with no label": 2}


def test_reading_imports_no_torch(tmp_path):
    nli(tmp_path)
    code = (
        "import sys, tiltlab.api as a; a.read_data(sys.argv[1], 'readout', []); print('torch' in sys.modules)"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", code, tmp_path / "train.parquet"], text=True)
        == "False\n"
    )


class Hub(BaseHTTPRequestHandler):
    """Has `lab/set`, with the tag `v1`, and the gated `lab/gated`."""

    def do_GET(self):
        found = self.path.endswith("lab/set/revision/v1")
        code = (
            "GatedRepo"
            if "gated" in self.path
            else "RevisionNotFound"
            if "lab/set" in self.path
            else "RepoNotFound"
        )
        self.send_response(200 if found else 401 if "gated" in self.path else 404)
        if not found:
            self.send_header("X-Error-Code", code)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(json.dumps({"id": "lab/set", "sha": "c" * 40}).encode())

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", address)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("lab/gated", "is gated. Ask for access.*HF_TOKEN"),
        ("lab/gated@v1", "is gated. Ask for access.*HF_TOKEN"),
        ("lab/ste", "Check its spelling"),
        ("lab/set@v2", "names a revision that the data set does not have"),
    ],
)
def test_a_hub_failure_is_one_line_with_its_cure(hub, name, message):
    with pytest.raises(InputError, match=rf"\A{name} .*{message}.*\Z"):
        read_rows(Source.of(name))


def test_a_revision_is_loaded_by_its_commit(hub, monkeypatch):
    def load(name, subset, split, revision):
        return datasets.Dataset.from_list([{"prompt": f"{name} at {revision}"}])

    monkeypatch.setattr(datasets, "load_dataset", load)
    assert read_rows(Source.of("lab/set@v1"))[0].text("prompt") == f"lab/set at {'c' * 40}"
    assert Source.of("lab/set@refs/pr/1").name == "set"
