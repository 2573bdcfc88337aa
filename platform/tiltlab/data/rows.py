"""The one reader: any table file or Hub data set as rows that know where they came from."""

import csv
import gzip
import io
import json
import random
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar
from unicodedata import normalize
from zipfile import BadZipFile, ZipFile

import pandas as pd
import pyarrow.parquet as pq

from tiltlab.config.base import Source
from tiltlab.errors import InputError, suggest

T = TypeVar("T")
FLAGS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "0"), False
)
FULL_WIDTH = str.maketrans("０１２３４５６７８９．－", "0123456789.-")
MAX_FILE_BYTES = 4 * 2**30
MAX_ROW_CHARACTERS = 10_000_000
Numbered = Iterator[tuple[str, Any]]


@dataclass(frozen=True)
class Row:
    """One record. Column names are in lower case with `_` for spaces; empty cells are absent."""

    origin: str
    """The file and place, for messages."""
    cells: dict[str, Any]

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.origin}: {problem}")

    def has(self, *columns: str) -> bool:
        """Whether any of `columns` is filled."""
        return any(column in self.cells for column in columns)

    def value(self, *columns: str) -> Any:
        """The first of `columns` that is filled."""
        for column in columns:
            if column in self.cells:
                return self.cells[column]
        raise self.error(
            f"{columns[0]!r} is missing or empty (the row has {', '.join(self.cells)}). "
            "If it goes by another name, map it with `columns`."
        )

    def text(self, *columns: str) -> str:
        value = self.value(*columns)
        if isinstance(value, dict | list):
            raise self.error(f"{columns[0]!r} should be text, not a {type(value).__name__}.")
        return str(value).strip()

    def number(self, *columns: str) -> float:
        """A decimal comma is read, unless it could be a thousands separator."""
        text = self.text(*columns).translate(FULL_WIDTH)
        if not re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+|\d+,(\d{1,2}|\d{4,})|0,\d+)([eE][+-]?\d+)?", text):
            raise self.error(f"{columns[0]!r} should be a plain number such as 0.25, not {text!r:.60}.")
        return float(text.replace(",", "."))

    def choice(self, meanings: Mapping[str, T], expected: str, *columns: str) -> T:
        """What the cell means, in any case, and with or without the decimals that a spreadsheet adds."""
        text = self.text(*columns)
        if (spelling := re.sub(r"[.,]0{1,2}$", "", text.lower())) not in meanings:
            raise self.error(f"{columns[0]!r} is {text!r:.60}. Use {expected}.")
        return meanings[spelling]

    def flag(self, *columns: str) -> bool:
        return self.choice(FLAGS, "true (1) or false (0)", *columns)


def read_rows(source: Source) -> list[Row]:
    """Every filled row of `source`, with its column mapping applied. `limit` is left to `subsample`."""
    renamed = {_column(theirs): ours for ours, theirs in source.columns.items()}
    rows: list[Row] = []
    for path in source.path:
        before, seen = len(rows), set[str]()
        for place, record in _records(path, source):
            origin = f"{path}, {place}"
            if not isinstance(record, dict):
                raise InputError(f"{origin}: expected an object with named fields, not {record!r:.60}.")
            if (length := _characters(record)) > MAX_ROW_CHARACTERS:
                raise InputError(
                    f"{origin} has {length:,} characters, and the limit is {MAX_ROW_CHARACTERS:,}."
                )
            seen.update(map(_column, record))
            cells = {_column(name): value for name, value in record.items() if _filled(value)}
            kept = {name: value for name, value in cells.items() if name not in source.columns}
            if mapped := kept | {ours: cells[theirs] for theirs, ours in renamed.items() if theirs in cells}:
                rows.append(Row(origin, mapped))
        if len(rows) == before:
            raise InputError(f"{path} has no rows.")
        for theirs in renamed.keys() - seen:
            raise InputError(f"{path} has no column {theirs!r}. {suggest(theirs, seen)}")
    return rows


def subsample(records: Sequence[T], limit: int | None) -> list[T]:
    """At most `limit` of `records`, in their order, and the same ones every time."""
    if limit is None or limit >= len(records):
        return list(records)
    return [records[index] for index in sorted(random.Random(0).sample(range(len(records)), limit))]


def as_typed(text: str) -> str:
    """Pasted no-break spaces and decomposed accents look the same to people, but are other tokens."""
    return normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")


@lru_cache(4096)
def _column(name: object) -> str:
    return "_".join(str(name).lower().split())


def _filled(value: object) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value is not None and value == value


def _characters(value: object) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return sum(map(_characters, value))
    return len(value) if isinstance(value, str) else 1


def _records(name: str, source: Source) -> Numbered:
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
    return next((index for index, row in enumerate(grid[:10]) if sum(map(_filled, row)) > 1), 0)


def _grid(grid: list[list[str]]) -> Numbered:
    if not grid:
        return
    top = _header(grid)
    names = [_column(name) for name in grid[top]]
    for name in names:
        if name and names.count(name) > 1:
            raise ValueError(f"the header has {name!r} twice.")
    last = next((cells for row in reversed(grid[top + 1 :]) if (cells := list(filter(_filled, row)))), [])
    if re.fullmatch(r"(grand )?(totals?|sum):?(\t[\d.,+-]+)+", "\t".join(last), re.IGNORECASE):
        raise ValueError(
            "the last row looks like a spreadsheet's total. Delete it, or move it up if it is data."
        )
    for number, row in enumerate(grid[top + 1 :], top + 2):
        if any(map(_filled, row[len(names) :])):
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
