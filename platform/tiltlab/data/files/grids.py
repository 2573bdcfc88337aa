"""The records in rows of cells under a header: delimited text, or a spreadsheet."""

import csv
import io
import re
from collections.abc import Collection
from typing import Any

from tiltlab.data.files.cells import Numbered, column_name, filled

type Grid = list[list[Any]]


def delimited(text: str, lone: Collection[str]) -> Grid:
    """`lone` are the names that head a file of one column, where another first row would be a title."""
    csv.field_size_limit(max(len(text) + 1, csv.field_size_limit()))  # It is the whole process's.
    lines = list(io.StringIO(text))
    delimiter = delimiter_of(lines, lone)
    # Strictly: a quote left open would swallow the rows after it.
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    grid, ends = [], [0]
    try:
        for row in reader:
            grid.append(row)
            ends.append(reader.line_num)
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}. Check the quotes up to there.") from None
    if len(grid) < len(lines):
        _refuse_swallowed_rows(lines, ends, delimiter, top=_header(grid, lone))
    return grid


def records_under_header(grid: Grid, lone: Collection[str]) -> Numbered:
    if not grid:
        return
    top = _header(grid, lone)
    names = [str(name).strip() for name in grid[top]]
    keys = list(map(column_name, names))
    for key in keys:
        if key and keys.count(key) > 1:
            raise ValueError(f"the header has {key!r} twice.")
    last = next((cells for row in reversed(grid[top + 1 :]) if (cells := list(filter(filled, row)))), [])
    if re.fullmatch(r"(grand )?(totals?|sum):?(\t[\d.,+%-]+)+", "\t".join(map(str, last)), re.IGNORECASE):
        raise ValueError(
            "the last row looks like a spreadsheet's total. Delete it, or move it up if it is data."
        )
    for number, row in enumerate(grid[top + 1 :], top + 2):
        if any(map(filled, row[len(names) :])):
            raise ValueError(
                f"row {number} has {len(row)} cells and the header {len(names)}. Check its quotes."
            )
        placed = enumerate(zip(names, row, strict=False), 1)
        yield (
            f"row {number}",
            {name or f"column_{place}": cell for place, (name, cell) in placed if name or filled(cell)},
        )


def _header(grid: Grid, lone: Collection[str]) -> int:
    """The header's index: the first row of two or more names, so a title may stand above it."""
    rows = [[column_name(name) for name in row if filled(name)] for row in grid[:10]]
    wide = next((index for index, names in enumerate(rows) if len(names) > 1), None)
    if wide is not None and any(name in lone for name in rows[wide]):
        return wide
    return next((index for index, names in enumerate(rows[:wide]) if names and names[0] in lone), wide or 0)


def delimiter_of(lines: list[str], lone: Collection[str]) -> str:
    def fit(delimiter: str) -> tuple[float, int]:
        """The share of rows that have as many cells as the header, if it has several; and how high that is."""
        grid = list(csv.reader(lines, delimiter=delimiter))
        top = _header(grid, lone)
        header, *rows = [row for row in grid[top:] if row] or [[]]
        return sum(len(row) == len(header) > 1 for row in rows) / max(len(rows), 1), -top

    fits = {delimiter: fit(delimiter) for delimiter in ",\t;"}
    best = max(fits, key=fits.__getitem__)
    if fits[best][0] > 0.5:
        return best
    name = column_name("".join(lines[-fits[","][1] :][:1])).strip('"')
    return "\t" if name in lone else ","  # Under one name, a comma is part of the text.


def _refuse_swallowed_rows(lines: list[str], ends: list[int], delimiter: str, top: int) -> None:
    """Two stray quotes make a valid cell of all between them. The sign is that each of its lines is a whole row."""
    width = lines[ends[top]].count(delimiter) + 1

    def is_row(line: str) -> bool:
        cells = line.split(delimiter)
        return len(cells) == width > 1 and all(re.match(r'"?[^\s"]', cell) for cell in cells)

    # Text has commas of its own, so there it takes more: two rows swallowed, and no other quote in the file.
    tabs = delimiter == "\t"
    if not tabs and sum(line.count('"') for line in lines) > 2:
        return
    for start, end in zip(ends[top:], ends[top + 1 :], strict=False):
        if end - start > (1 if tabs else 2) and all(map(is_row, filter(filled, lines[start:end]))):
            raise ValueError(
                f"the quote that opens on line {start + 1} closes on line {end}, but those lines look like rows. "
                'If they are, write a cell such as "To be as """To be". If they are one cell, save the file as xlsx.'
            )
