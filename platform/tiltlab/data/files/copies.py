"""A copy of a user's file with fewer rows, in the same format and with every column."""

import csv
import gzip
import io
import json
from collections.abc import Collection
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tiltlab.config.base import Source
from tiltlab.data.files.cells import NO_CLASS
from tiltlab.data.files.formats import contents_of, decoded_text, lone_columns, records_in, suffix_of
from tiltlab.data.files.grids import delimited, delimiter_of


def copy_without(name: str, source: Source, places: Collection[int]) -> tuple[str, bytes]:
    """Its ending and its contents. `places` count lines or rows from 1, as `records_in` does.

    A Hub data set becomes JSON lines.
    """
    if not (path := Path(name)).is_file():
        records = _kept([record for _, record in records_in(name, source)], places)
        lines = (
            json.dumps({key: one for key, one in record.items() if one is not NO_CLASS}, default=str)
            for record in records
        )
        return ".jsonl", "".join(f"{line}\n" for line in lines).encode()
    suffix = suffix_of(name)
    copy = _copy(contents_of(path), suffix, lone_columns(source), places)
    return (f"{suffix}.gz", gzip.compress(copy, mtime=0)) if path.suffix.lower() == ".gz" else (suffix, copy)


def _copy(raw: bytes, suffix: str, lone: Collection[str], places: Collection[int]) -> bytes:
    out = io.BytesIO()
    if suffix == ".parquet":
        table = pq.read_table(io.BytesIO(raw))
        pq.write_table(table.take(pa.array(_kept(list(range(len(table))), places), pa.int64())), out)
        return out.getvalue()
    if suffix == ".xlsx":
        from openpyxl import load_workbook

        book = load_workbook(io.BytesIO(raw), data_only=True)  # A formula would point at other rows.
        for place in sorted(places, reverse=True):
            book.worksheets[0].delete_rows(place)
        book.save(out)
        return out.getvalue()
    text, written = decoded_text(raw), io.StringIO()
    if suffix in (".csv", ".tsv"):
        delimiter = delimiter_of(list(io.StringIO(text)), lone)
        csv.writer(written, delimiter=delimiter).writerows(_kept(delimited(text, lone), places))
    elif text.lstrip().startswith("["):
        json.dump(_kept(json.loads(text), places), written, ensure_ascii=False, indent=1)
    else:
        written.write("\n".join(_kept(text.split("\n"), places)))
    return written.getvalue().encode(json.detect_encoding(raw))


def _kept[T](rows: list[T], places: Collection[int]) -> list[T]:
    return [row for place, row in enumerate(rows, 1) if place not in places]
