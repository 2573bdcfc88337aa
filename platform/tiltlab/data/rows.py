"""The one reader: any table file or Hub data set as rows that know where they came from."""

import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unicodedata import normalize

from tiltlab.config.base import Source
from tiltlab.data.formats import column_name, filled, records_in
from tiltlab.errors import InputError, suggest

FLAGS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0"), False),
}
FULL_WIDTH = str.maketrans("０１２３４５６７８９．－", "0123456789.-")
MAX_ROW_CHARACTERS = 10_000_000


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

    def choice[T](self, meanings: Mapping[str, T], expected: str, *columns: str) -> T:
        """What the cell means, in any case, and with or without the decimals that a spreadsheet adds."""
        text = self.text(*columns)
        if (spelling := re.sub(r"[.,]0{1,2}$", "", text.lower())) not in meanings:
            raise self.error(f"{columns[0]!r} is {text!r:.60}. Use {expected}.")
        return meanings[spelling]

    def flag(self, *columns: str) -> bool:
        return self.choice(FLAGS, "true (1) or false (0)", *columns)


def read_rows(source: Source) -> list[Row]:
    """Every filled row of `source`, with its column mapping applied. `limit` is left to `subsample`."""
    renamed = {column_name(theirs): ours for ours, theirs in source.columns.items()}
    rows: list[Row] = []
    for path in source.path:
        before, seen = len(rows), set[str]()
        for place, record in records_in(path, source):
            origin = f"{path}, {place}"
            if not isinstance(record, dict):
                raise InputError(f"{origin}: expected an object with named fields, not {record!r:.60}.")
            if (length := _characters(record)) > MAX_ROW_CHARACTERS:
                raise InputError(
                    f"{origin} has {length:,} characters, and the limit is {MAX_ROW_CHARACTERS:,}."
                )
            seen.update(map(column_name, record))
            cells = {column_name(name): value for name, value in record.items() if filled(value)}
            kept = {name: value for name, value in cells.items() if name not in source.columns}
            if mapped := kept | {ours: cells[theirs] for theirs, ours in renamed.items() if theirs in cells}:
                rows.append(Row(origin, mapped))
        if len(rows) == before:
            raise InputError(f"{path} has no rows.")
        for theirs in renamed.keys() - seen:
            raise InputError(f"{path} has no column {theirs!r}. {suggest(theirs, seen)}")
    return rows


def subsample[T](records: Sequence[T], limit: int | None) -> list[T]:
    """At most `limit` of `records`, in their order, and the same ones every time."""
    if limit is None or limit >= len(records):
        return list(records)
    return [records[index] for index in sorted(random.Random(0).sample(range(len(records)), limit))]


def as_typed(text: str) -> str:
    """Pasted no-break spaces and decomposed accents look the same to people, but are other tokens."""
    return normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")


def _characters(value: object) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return sum(map(_characters, value))
    return len(value) if isinstance(value, str) else 1
