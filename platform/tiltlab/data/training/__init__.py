"""Demonstrations, preferences and prompts, as the records that a stage trains on."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tiltlab.config.base import Source
from tiltlab.data import forecasts
from tiltlab.data.columns import account
from tiltlab.data.rows import Row, Unusable, describe_dropped, read_rows, subsample, usable
from tiltlab.data.training import layouts
from tiltlab.data.training.layouts import Record
from tiltlab.data.training.rankings import ordered_pairs
from tiltlab.errors import InputError

__all__ = [
    "Kind",
    "Record",
    "Records",
    "Unusable",
    "describe_dropped",
    "keep_usable",
    "ordered_pairs",
    "read_records",
]

type Kind = Literal["sft", "preferences", "prompts"]

BUNDLED = {
    ("sft", "forecasts"): forecasts.demonstrations,
    ("sft", "forecasts-wide"): forecasts.wide_demonstrations,
    ("prompts", "forecasts-even"): forecasts.even_prompts,
    ("prompts", "forecasts"): forecasts.prompts,
    ("prompts", "forecasts-opinions"): forecasts.opinions,
}
_PARSERS = {"sft": layouts.demonstration, "preferences": layouts.preference, "prompts": layouts.prompt}


@dataclass(frozen=True)
class Records:
    """
    - sft: `messages`, which end with an answer;
    - preferences: `prompt` (messages), `answers` and `pairs` of their indices, the better one first. An answer
      is text, or a whole turn if it has reasoning or tool calls;
    - prompts: `prompt`; for a forecast, its right `chance` and whether it is of a `good` outcome; and the
      `opinion` that the user states in it, if any.

    Each has `tools` if its row gives some.
    """

    records: list[Record]
    dropped: dict[str, int]
    columns: dict[str, str] = field(default_factory=dict)
    """The fate of each of the file's columns."""
    origins: list[tuple[int, str]] = field(default_factory=list)
    """Each record's row, counted from 0 through the files, and its `source` or else its file."""


def read_records(
    source: Source, kind: Kind, extended: Callable[[Row, Record], Record] = lambda _, record: record
) -> Records:
    """`extended` may read more of a row into its record."""
    name = ", ".join(source.path)
    if bundled := BUNDLED.get((kind, name)):
        rows = [Row(source.name, cells) for cells in bundled()]
    else:
        rows = read_rows(source)
    layouts.check_layout(rows, kind)
    records, dropped = usable(rows, lambda row: extended(row, _PARSERS[kind](row) | layouts.tools(row)), name)
    if source.without and (last := max(source.without)) >= len(rows):
        raise InputError(f"without: {name} has rows 0 to {len(rows) - 1}, and no {last}.")
    numbers, cut = (number for number, row in enumerate(rows) if not row.dropped), set(source.without)
    kept = [
        one for one in subsample(list(zip(numbers, records, strict=True)), source.limit) if one[0] not in cut
    ]
    if not kept:
        raise InputError(f"without: it leaves no row of {name}.")
    origins = [
        (number, str(rows[number].cells.get("source", Path(rows[number].path).name)).strip())
        for number, _ in kept
    ]
    return Records([record for _, record in kept], dropped, account(rows, spare="context"), origins)


def keep_usable(rows: list[Any], convert: Callable[[Any], Record], name: str) -> Records:
    return Records(*usable(rows, convert, name))
