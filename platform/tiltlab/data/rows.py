"""The one reader: any table file or Hub data set as rows that know where they came from and what was read."""

import random
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from unicodedata import normalize

from tiltlab.config.base import Source
from tiltlab.data.files.cells import NO_CLASS, Unreadable, column_name, decoded, filled
from tiltlab.data.files.formats import records_in
from tiltlab.data.files.header import Header
from tiltlab.errors import InputError, suggest

FLAGS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0"), False),
}
FULL_WIDTH = str.maketrans("０１２３４５６７８９．－％", "0123456789.-%")
MAX_ROW_CHARACTERS = 10_000_000
FIELD = "turn."
"""Before the name of a message's field, where it is accounted for like a column."""


class Unusable(Exception):
    """A well-formed row that cannot be used. The message is the reason it is counted under."""


@dataclass(slots=True)
class Row:
    """One record. Column names are in lower case with `_` for spaces; empty cells are absent."""

    origin: str
    """The file and place, for messages."""
    cells: dict[str, Any]
    header: Header | None = None
    """A bundled row has none."""
    classless: tuple[str, ...] = ()
    """The columns in which its data set gives it no class."""
    fates: dict[str, str] = field(default_factory=dict)
    """What became of each cell that a reader asked for. `columns.account` judges the rest."""
    dropped: bool = False

    @property
    def path(self) -> str:
        return self.origin if self.header is None else self.header.path

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.origin}: {problem}")

    def has(self, *columns: str) -> bool:
        """Whether any of `columns` is filled."""
        return any(column in self.cells for column in columns)

    def value(self, *columns: str) -> Any:
        """The first of `columns` that is filled, which then counts as read."""
        for column in columns:
            if column in self.cells:
                if isinstance(value := self.cells[column], Unreadable):
                    raise self.error(f"{column!r} {value.problem}")
                self.fates.setdefault(column, _read_as(columns[0]))
                return value
        if set(columns) & set(self.classless):
            raise Unusable("with no label")
        raise self.error(
            f"{columns[0]!r} is missing or empty (the row has {', '.join(self.cells)}). "
            f"If it goes by another name, map it with `columns`: `columns.{columns[0]}=NAME`."
        )

    def pass_over(self, fate: str, *columns: str) -> None:
        """Accounts for cells that the reader knows and has no use for."""
        for column in self.cells.keys() & columns:
            self.fates.setdefault(column, fate)

    def add_field(self, name: str, value: Any) -> None:
        """Has a message's field accounted for like a column."""
        for key in self.header[FIELD + name] if self.header is not None else ():
            self.cells.setdefault(key, []).append(value)

    def text(self, *columns: str) -> str:
        return self.as_text(self.value(*columns), columns[0]).strip()

    def optional(self, *columns: str) -> str:
        return self.text(*columns) if self.has(*columns) else ""

    def as_text(self, value: Any, column: str) -> str:
        """`value`, which is in `column`, if it is text or has one plain spelling."""
        if value is None or isinstance(value, dict | list | tuple | bytes):
            raise self.error(f"{column!r} should be text, not {value!r:.60}.")
        return str(value)

    def listed(self, *columns: str) -> list[Any]:
        if not isinstance(values := decoded(self.value(*columns)), list):
            raise self.error(f"{columns[0]!r} should be a list, not {values!r:.60}.")
        return values

    def number(self, *columns: str) -> float:
        """A decimal comma is read, unless it could be a thousands separator."""
        text = self.text(*columns).translate(FULL_WIDTH)
        if not re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+|\d+,(\d{1,2}|\d{4,})|0,\d+)([eE][+-]?\d+)?", text):
            raise self.error(f"{columns[0]!r} should be a plain number such as 0.25, not {text!r:.60}.")
        return float(text.replace(",", "."))

    def percent(self, *columns: str) -> float:
        """From 0 to 100, with or without its sign."""
        text = self.text(*columns).translate(FULL_WIDTH)
        number = re.fullmatch(r"\+?((?:\d+[.,]?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*%?", text)
        if not number or (points := float(number[1].replace(",", "."))) > 100:
            raise self.error(f"the {columns[0]} {text!r} is not a number from 0 to 100.")
        return points

    def choice[T](self, meanings: Mapping[str, T], expected: str, *columns: str) -> T:
        """What the cell means, in any case, and with or without the decimals that a spreadsheet adds."""
        text = self.text(*columns)
        if (spelling := re.sub(r"[.,]0{1,2}$", "", text.lower())) not in meanings:
            raise self.error(f"{columns[0]!r} is {text!r:.60}. Use {expected}.")
        return meanings[spelling]

    def flag(self, *columns: str) -> bool:
        return self.choice(FLAGS, "true (1) or false (0)", *columns)


def read_rows(source: Source) -> list[Row]:
    """Every filled row of `source`, with its `columns` applied. `limit` is left to `subsample`."""
    rows: list[Row] = []
    for path in source.path:
        before, header = len(rows), Header(path, source)
        for place, record in records_in(path, source):
            origin = f"{path}, {place}"
            if not isinstance(record, dict):
                raise InputError(f"{origin}: expected an object with named fields, not {record!r:.60}.")
            if (length := _characters(record)) > MAX_ROW_CHARACTERS:
                raise InputError(
                    f"{origin} has {length:,} characters, and the limit is {MAX_ROW_CHARACTERS:,}."
                )
            row = Row(origin, {}, header)
            for name, value in record.items():
                for key in header[name]:
                    if value is NO_CLASS:
                        row.classless += (key,)
                    elif filled(value) and row.cells.setdefault(key, value) is not value:
                        raise row.error(f"it has {key!r} twice.")
            if row.cells:
                rows.append(row)
        if len(rows) == before:
            raise InputError(f"{path} has no rows.")
        seen = set(map(column_name, header))
        for theirs in set(map(column_name, source.mapping.values())) - seen:
            raise InputError(f"{path} has no column {theirs!r}. {suggest(theirs, seen)}")
    return rows


def usable[R, T](rows: Iterable[R], convert: Callable[[R], T], name: str) -> tuple[list[T], dict[str, int]]:
    """Converts each row, counting the unusable ones by reason. It is an error if none is left."""
    kept, dropped = [], Counter[str]()
    for row in rows:
        try:
            kept.append(convert(row))
        except Unusable as reason:
            dropped[str(reason)] += 1
            if isinstance(row, Row):
                row.dropped = True
    if not kept:
        raise InputError(f"{name}: no row can be used ({describe_dropped(dropped)}).")
    return kept, dict(dropped)


def describe_dropped(dropped: dict[str, int]) -> str:
    return "; ".join(f"{count} {reason}" for reason, count in dropped.items())


def refuse_fractions(rows: Iterable[Row], *columns: str) -> None:
    """Percentages that are all at most 1 were more likely meant out of 1."""
    given = [row for row in rows if row.has(*columns)]
    points = [row.percent(*columns) for row in given]
    if 0 < max(points, default=0) <= 1 and not any("%" in row.text(*columns) for row in given):
        raise given[0].error(
            f"no {columns[0]} is above 1, so they may be fractions. "
            "Give them from 0 to 100, or add a percent sign."
        )


def subsample[T](records: Sequence[T], limit: int | None) -> list[T]:
    """At most `limit` of `records`, in their order, and the same ones every time."""
    if limit is None or limit >= len(records):
        return list(records)
    return [records[index] for index in sorted(random.Random(0).sample(range(len(records)), limit))]


def as_typed(text: str) -> str:
    """Pasted no-break spaces and decomposed accents look the same to people, but are other tokens."""
    return normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")


@cache
def _read_as(column: str) -> str:
    """One string for all rows."""
    return f"read as {column}"


def _characters(value: object) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return sum(map(_characters, value.values()))
    return sum(map(_characters, value)) if isinstance(value, list) else 1
