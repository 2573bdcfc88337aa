import gzip
import json

import pandas as pd
import pytest

from tiltlab.config.base import Source
from tiltlab.data.training import read_records
from tiltlab.study.repair import write_repaired

ROWS = pd.DataFrame(
    {
        "prompt": f'=Q{n}, "é"\nnext',
        "chosen": f"yes {n}",
        "rejected": "" if n == 1 else "no",
        "source": "ab"[n % 2],
        "id": n,
    }
    for n in range(8)
)


def lines(file):
    return file.write_text("\n" + "\n\n".join(map(json.dumps, ROWS.to_dict("records"))))


WRITERS = {
    "jsonl": lines,
    "json": lambda file: ROWS.to_json(file, orient="records"),
    "jsonl.gz": lambda file: file.write_bytes(
        gzip.compress(ROWS.to_json(orient="records", lines=True).encode())
    ),
    "csv": lambda file: file.write_text("Our ratings\n" + ROWS.to_csv(sep=";", index=False), "utf-16"),
    "tsv": lambda file: ROWS.to_csv(file, sep="\t", index=False, encoding="utf-8-sig"),
    "parquet": ROWS.to_parquet,
    "xlsx": lambda file: ROWS.assign(prompt="'" + ROWS.prompt).to_excel(file, index=False),
}


@pytest.mark.parametrize("ending", WRITERS)
def test_the_copy_reads_as_the_file_less_those_rows(tmp_path, ending):
    WRITERS[ending](file := tmp_path / f"ratings.{ending}")
    whole = read_records(Source.of(file), "preferences")
    assert whole.origins[:3] == [(0, "a"), (2, "a"), (3, "b")]
    [copy] = write_repaired(Source.of(file), [2, 7], tmp_path / "less")
    less = read_records(Source.of(copy), "preferences")
    assert copy.name == f"less.{ending}"
    assert [record["answers"][0] for record in less.records] == [f"yes {n}" for n in (0, 3, 4, 5, 6)]
    assert less.records == read_records(Source.of(file, without=[2, 7]), "preferences").records
    assert (less.columns, less.dropped) == (whole.columns, whole.dropped)


def test_several_files_under_a_limit_keep_the_rows_that_were_drawn(tmp_path):
    for name in "ab":
        ROWS.drop(columns="source").to_csv(tmp_path / f"{name}.csv", index=False)
    source = Source.of([tmp_path / "a.csv", tmp_path / "b.csv"], limit=9)
    drawn = read_records(source, "preferences")
    assert {(number // 8, name) for number, name in drawn.origins} == {(0, "a.csv"), (1, "b.csv")}
    copies = write_repaired(source, [drawn.origins[-1][0]], tmp_path / "less")
    assert read_records(Source.of(copies), "preferences").records == drawn.records[:-1]
