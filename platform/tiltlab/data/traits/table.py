"""A trait's rows as a table of items, each with its slice."""

from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd

from tiltlab.config.base import Source
from tiltlab.data.columns import account
from tiltlab.data.files.cells import column_name
from tiltlab.data.rows import Row, subsample, usable
from tiltlab.errors import InputError, suggest

type Item = dict[str, Any]


def item_table(
    rows: Sequence[Row], convert: Callable[[Row], Item], source: Source, by: str | None
) -> pd.DataFrame:
    """Every usable row. `limited` applies the source's limit."""
    name, column = ", ".join(source.path), column_name(by or "slice")
    if by and not any(row.has(column) for row in rows):
        raise InputError(
            f"by: {name} has no column {by!r}. {suggest(by, {key for row in rows for key in row.cells})}"
        )
    items, dropped = usable(rows, lambda row: convert(row) | {"slice": row.optional(column)}, name)
    table = pd.DataFrame(items)
    table.attrs = {"dropped": dropped, "columns": account(rows, spare="context")}
    return table


def limited(items: pd.DataFrame, limit: int | None) -> pd.DataFrame:
    return items.iloc[subsample(range(len(items)), limit)].reset_index(drop=True)
