"""The records in a table file, as people save it, or in a Hub data set."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import pandas as pd
import pyarrow.parquet as pq

from tiltlab.config.base import Source
from tiltlab.errors import InputError

MAX_FILE_BYTES = 4 * 2**30
type Numbered = Iterator[tuple[str, Any]]
"""Each record, after its place in the file."""


@lru_cache(4096)
def column_name(name: object) -> str:
    return "_".join(str(name).lower().split())


def filled(value: object) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value is not None and value == value


def records_in(name: str, source: Source) -> Numbered:
    path = Path(name)
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    if not path.is_file():
        on_hub = suffix not in _PARSERS and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)
        if not (on_hub or path.is_dir()):
            raise InputError(f"{name}: no such file.")
        yield from _hub(name, source)
        return
    if suffix not in _PARSERS:
        raise InputError(f"{name}: cannot read {suffix or 'such'} files. Use {', '.join(_PARSERS)}.")
    try:
        yield from _PARSERS[suffix](_contents(path))
    except UnicodeDecodeError as error:
        raise InputError(
            f"{name} is not UTF-8 or UTF-16 text (byte {error.start}). Save it as UTF-8."
        ) from None
    except (ValueError, OSError, EOFError, csv.Error, BadZipFile, zlib.error, RecursionError) as error:
        raise InputError(f"{name}: {error}") from None


def _contents(path: Path) -> bytes:
    _check_size(path.stat().st_size)
    if path.suffix.lower() != ".gz":
        return path.read_bytes()
    with gzip.open(path) as file:
        _check_size(file.seek(MAX_FILE_BYTES + 1))  # It stops at the end, and keeps nothing in memory.
        file.rewind()
        return file.read()


def _check_size(unpacked: int) -> None:
    if unpacked > MAX_FILE_BYTES:
        raise ValueError(
            f"it holds more than {MAX_FILE_BYTES / 2**30:g} GiB, the limit for one file. Give a sample of it."
        )


def _text(raw: bytes) -> io.StringIO:
    """A code fence around it all, as pasted from a chat, becomes blank lines."""
    text = raw.decode(json.detect_encoding(raw))
    fenced = re.fullmatch(r"```\w*(\r?\n.*\n)```\s*", text, re.DOTALL)
    return io.StringIO(fenced[1] if fenced else text, newline=None)


def _json_lines(raw: bytes) -> Numbered:
    for number, line in enumerate(_text(raw), 1):
        if line.strip():
            try:
                yield f"line {number}", json.loads(line)
            except json.JSONDecodeError as error:
                raise ValueError(f"line {number} is not JSON ({error.msg}, column {error.colno}).") from None


def _json(raw: bytes) -> Numbered:
    text = _text(raw).read()
    return _numbered(json.loads(text)) if text.lstrip().startswith("[") else _json_lines(raw)


def _delimited(raw: bytes) -> Numbered:
    csv.field_size_limit(len(raw) + 1)

    def agreement(grid: list[list[str]]) -> float:
        """The share of rows that have as many cells as the header, if it has several."""
        header, *rows = [row for row in grid[_header(grid) :] if row] or [[]]
        return sum(len(row) == len(header) > 1 for row in rows) / max(len(rows), 1)

    grids = {delimiter: list(csv.reader(_text(raw), delimiter=delimiter)) for delimiter in ",\t;"}
    best = max(grids, key=lambda delimiter: (agreement(grids[delimiter]), -_header(grids[delimiter])))
    # Strictly this time: a quote left open would swallow the rows after it.
    reader = csv.reader(_text(raw), delimiter=best if agreement(grids[best]) > 0.5 else ",", strict=True)
    try:
        return _grid(list(reader))
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}. Check the quotes up to there.") from None


def _workbook(raw: bytes) -> Numbered:
    _check_size(sum(part.file_size for part in ZipFile(io.BytesIO(raw)).infolist()))
    sheet = pd.read_excel(io.BytesIO(raw), header=None, dtype=str, na_filter=False, engine="openpyxl")
    return _grid(sheet.to_numpy().tolist())


def _header(grid: list[list[str]]) -> int:
    """The header's index: the first row of two or more names, so a title may stand above it."""
    return next((index for index, row in enumerate(grid[:10]) if sum(map(filled, row)) > 1), 0)


def _grid(grid: list[list[str]]) -> Numbered:
    if not grid:
        return
    top = _header(grid)
    names = [column_name(name) for name in grid[top]]
    for name in names:
        if name and names.count(name) > 1:
            raise ValueError(f"the header has {name!r} twice.")
    last = next((cells for row in reversed(grid[top + 1 :]) if (cells := list(filter(filled, row)))), [])
    if re.fullmatch(r"(grand )?(totals?|sum):?(\t[\d.,+-]+)+", "\t".join(last), re.IGNORECASE):
        raise ValueError(
            "the last row looks like a spreadsheet's total. Delete it, or move it up if it is data."
        )
    for number, row in enumerate(grid[top + 1 :], top + 2):
        if any(map(filled, row[len(names) :])):
            raise ValueError(
                f"row {number} has {len(row)} cells and the header {len(names)}. Check its quotes."
            )
        yield f"row {number}", {name: cell for name, cell in zip(names, row, strict=False) if name}


def _parquet(raw: bytes) -> Numbered:
    file = pq.ParquetFile(io.BytesIO(raw))
    _check_size(sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups)))
    return _numbered(file.read().to_pylist())


def _hub(name: str, source: Source) -> Numbered:
    import datasets

    try:
        table = datasets.load_dataset(name, source.subset, split=source.split)
    except Exception as error:
        raise InputError(f"{name} is not a file, and did not load as a Hub data set: {error}") from error
    classes = {
        key: kind.names for key, kind in table.features.items() if isinstance(kind, datasets.ClassLabel)
    }
    return _numbered(
        [
            row | {key: names[row[key]] if row[key] >= 0 else None for key, names in classes.items()}
            for row in table
        ]
    )


def _numbered(records: list[Any]) -> Numbered:
    return ((f"row {number}", record) for number, record in enumerate(records, 1))


_PARSERS: dict[str, Callable[[bytes], Numbered]] = {
    ".jsonl": _json,
    ".json": _json,
    ".csv": _delimited,
    ".tsv": _delimited,
    ".parquet": _parquet,
    ".xlsx": _workbook,
}
