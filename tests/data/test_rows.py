import csv
import gzip
import io
import json

import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tiltlab.config.base import Source
from tiltlab.data.files.formats import MAX_FILE_BYTES
from tiltlab.data.rows import MAX_ROW_CHARACTERS, Row, read_rows
from tiltlab.errors import InputError

CLEAN = [{"my_text": "nan", "label": "None"}, {"my_text": '北京, "a; b", c', "label": "007"}]


def delimited(delimiter=",", records=CLEAN):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(
        [[" My Text", "LABEL "], *(row.values() for row in records)]
    )
    return text.getvalue()


def binary(method):
    buffer = io.BytesIO()
    getattr(pd.DataFrame(CLEAN), method)(buffer, index=False)
    return buffer.getvalue()


FILES = {
    "a.csv": delimited().encode(),
    "bom.csv": delimited().encode("utf-8-sig"),
    "spreadsheet.csv": delimited("\t").encode("utf-16"),
    "semicolons.CSV": delimited(";").encode(),
    "title.csv": ("Results, second try\n\n" + delimited(";") + ";\n\n").encode(),
    "pasted.csv": f"```csv\n{delimited()}```\n".encode(),
    "a.csv.gz": gzip.compress(delimited().encode()),
    "a.json": json.dumps(CLEAN, indent=1).encode(),
    "lines.json": "\n".join(map(json.dumps, CLEAN)).encode(),
    "a.jsonl": "\r\n\r\n".join(map(json.dumps, CLEAN)).encode("utf-8-sig"),
    "a.parquet": binary("to_parquet"),
    "a.xlsx": binary("to_excel"),
}


def read(folder, name, content, **settings):
    (folder / name).write_bytes(content)
    return [row.cells for row in read_rows(Source.of(folder / name, **settings))]


@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name):
    assert read(tmp_path, name, FILES[name]) == CLEAN


@given(
    st.lists(st.text('ab,;\t"\n北', min_size=1).filter(str.strip), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
)
def test_any_text_survives_any_delimiter(tmp_path_factory, texts, delimiter):
    # Tabs and line breaks together can look like swallowed rows, which are refused.
    assume(delimiter != "\t" or not any("\t" in text and "\n" in text for text in texts))
    records = [{"my_text": text, "label": "x"} for text in texts]
    assert read(tmp_path_factory.mktemp("rows"), "a.csv", delimited(delimiter, records).encode()) == records


def test_a_single_column_is_not_split(tmp_path):
    assert read(tmp_path, "a.csv", b"prompt\nWait; then go\nStop\n") == [
        {"prompt": "Wait; then go"},
        {"prompt": "Stop"},
    ]


def test_a_mapping_renames_a_column(tmp_path):
    assert read(tmp_path, "a.csv", FILES["a.csv"], columns={"label": "My Text"})[0]["label"] == "nan"
    with pytest.raises(InputError, match=r"no column 'my_txt'\. Did you mean 'my_text'"):
        read(tmp_path, "a.csv", FILES["a.csv"], columns={"label": "my_txt"})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"a": 1}\n{"a": \n', "a.jsonl: line 2 is not JSON"),
        ("a.json", b"[1]", "a.json, row 1: expected an object"),
        ("a.csv", b"a,b\n1,2\n1,2,3\n", "row 3 has 3 cells and the header 2"),
        ("a.csv", b'a,b\n1,"open\n2,3\n', "line 3.*quotes"),
        ("a.csv", b"a,A\n1,2\n", "the header has 'a' twice"),
        ("a.csv", "a,b\nZürich,2\n".encode("cp1252"), "not UTF-8"),
        ("a.csv", b"a,b,c\nx,2,y\nTotal,2,\n\n", "looks like a spreadsheet's total"),
        ("a.csv", b"", "has no rows"),
        ("a.parquet", b"text", "a.parquet: "),
        ("a.xlsx", b"text", "a.xlsx: "),
        ("a.csv.gz", FILES["a.csv.gz"][:10] + b"\xff" * 30, "a.csv.gz: "),
        ("a.pkl", b"", "cannot read .pkl"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


def test_a_row_is_read_up_to_the_limit(tmp_path):
    def chat(length):
        return json.dumps({"messages": [{"content": "a" * (length - 1)}, {"content": "b"}]}).encode()

    assert len(read(tmp_path, "a.jsonl", chat(MAX_ROW_CHARACTERS))) == 1
    with pytest.raises(InputError, match="line 1 has 10,000,001 characters, and the limit is 10,000,000"):
        read(tmp_path, "a.jsonl", chat(MAX_ROW_CHARACTERS + 1))


def test_too_large_a_file_is_refused_unread(tmp_path):
    with (tmp_path / "a.csv").open("wb") as sparse:
        sparse.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="more than 4 GiB"):
        read_rows(Source.of(tmp_path / "a.csv"))


@pytest.mark.parametrize("name", ["a.csv.gz", "a.parquet", "a.xlsx"])
def test_a_packed_file_counts_by_its_contents(tmp_path, monkeypatch, name):
    table = pd.DataFrame({"text": [f"{row}" + "a" * 1000 for row in range(100)], "label": "x"})
    save = {"a.csv.gz": table.to_csv, "a.parquet": table.to_parquet, "a.xlsx": table.to_excel}[name]
    save(tmp_path / name, index=False)
    monkeypatch.setattr("tiltlab.data.files.formats.MAX_FILE_BYTES", 2 * (tmp_path / name).stat().st_size)
    with pytest.raises(InputError, match="the limit for one file"):
        read_rows(Source.of(tmp_path / name))


def test_a_decimal_comma_is_read_unless_it_could_be_thousands():
    assert Row("here", {"rate": "12,5"}).number("rate") == 12.5
    assert Row("here", {"rate": "１２．５"}).number("rate") == 12.5
    with pytest.raises(InputError, match="here: 'rate' should be a plain number"):
        Row("here", {"rate": "1,234"}).number("rate")


def test_a_data_set_is_loaded_by_name_with_its_class_names(tmp_path, monkeypatch):
    import datasets

    features = datasets.Features(
        {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])}
    )
    table = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [1, -1]}, features)
    (tmp_path / "lab" / "set").mkdir(parents=True)
    table.to_parquet(tmp_path / "lab" / "set" / "test.parquet")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    rows = read_rows(Source.of("lab/set", split="test"))
    assert [row.cells for row in rows] == [{"text": "a", "label": "yes"}, {"text": "b"}]
