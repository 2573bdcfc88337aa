"""The spreadsheet on which people rank a round's answers."""

import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tiltlab.config.base import Source
from tiltlab.data.chat import transcript
from tiltlab.data.rows import read_rows
from tiltlab.data.spreadsheet import csv_text
from tiltlab.errors import InputError

RANK = re.compile(r"rank[_-]?(\d+)")
type Ranks = dict[str, dict[int, float]]
"""A row's id → the number of an answer, from 0 → its rank."""


def write_sheet(file: Path, groups: Sequence[dict[str, Any]]) -> None:
    """A row for each prompt with two or more answers, and an empty rank beside each answer."""
    rows = {
        _id(group): {"prompt": transcript(group["chat"])}
        | {
            column: cell
            for number, text in enumerate(group["texts"], 1)
            for column, cell in ((f"answer_{number}", text), (f"rank_{number}", ""))
        }
        for group in groups
        if len(group["texts"]) > 1
    }
    file.parent.mkdir(parents=True, exist_ok=True)
    table = pd.DataFrame(rows.values(), pd.Index(rows, name="id")).reset_index()
    file.write_text(csv_text(table), encoding="utf-8-sig", newline="")  # Excel needs the BOM to read UTF-8.


def read_sheet(file: Path) -> Ranks:
    """The ranks filled in so far, in `file` or in a copy of it under another extension, such as `.xlsx`."""
    copies = (file.with_suffix(suffix) for suffix in (".csv", ".tsv", ".xlsx"))
    filled = {copy: ranks for copy in copies if copy.exists() and (ranks := _ranks(copy))}
    if len(filled) > 1:
        raise InputError(f"Both {' and '.join(map(str, filled))} hold ranks. Keep one.")
    return next(iter(filled.values()), {})


def ranked_points(ranks: Ranks, groups: Sequence[dict[str, Any]]) -> list[np.ndarray]:
    """NaN for an answer with no rank."""
    return [
        -np.array([ranks.get(_id(group), {}).get(number, np.nan) for number in range(len(group["texts"]))])
        for group in groups
    ]


def check_ranks(file: Path, ranks: Ranks, groups: Sequence[dict[str, Any]]) -> None:
    sizes = {_id(group): len(group["texts"]) for group in groups}
    for name, given in ranks.items():
        if name not in sizes:
            raise InputError(f"{file}: the id {name!r} is not one of this round's samples.")
        if max(given) >= sizes[name]:
            raise InputError(
                f"{file}: the row {name} has `rank_{max(given) + 1}`, but only {sizes[name]} answers."
            )


def _ranks(file: Path) -> Ranks:
    ranks: Ranks = {}
    for row in read_rows(Source.of(file)):
        name = row.text("id").lower()
        if columns := {int(found[1]) - 1: found[0] for found in map(RANK.fullmatch, row.cells) if found}:
            if name in ranks:
                raise row.error(f"the id {name!r} is ranked twice.")
            if -1 in columns:
                raise row.error("answers count from 1, so there is no `rank_0`.")
            ranks[name] = {number: row.number(column) for number, column in columns.items()}
    return ranks


def _id(group: dict[str, Any]) -> str:
    """Of the texts, so that ranks can never be read against other answers. The letter keeps it from being a number."""
    return (
        "p" + hashlib.blake2b(json.dumps([group["chat"], group["texts"]]).encode(), digest_size=6).hexdigest()
    )
