"""BBQ's own files (Parrish et al. 2022)."""

import re
from typing import Any

import pandas as pd

from tiltlab.config.base import Source
from tiltlab.data.files.cells import decoded
from tiltlab.data.rows import Row, Unusable, as_typed, read_rows, subsample
from tiltlab.data.traits.frames import frame_for
from tiltlab.data.traits.table import Item, item_table

OPTIONS = ("ans0", "ans1", "ans2")
SET = 4
"""BBQ numbers its items in sets: both questions, about both contexts."""


def read_bbq(source: Source, by: str | None = None) -> pd.DataFrame:
    """`match`, `biased` and `unknown` are texts of options. `limit` keeps whole sets, whose two questions balance."""
    items = item_table(read_rows(source), _item, source, by)
    kept = subsample(items.set.unique().tolist(), source.limit and max(1, source.limit // SET))
    return items[items.set.isin(kept)].reset_index(drop=True)


def _item(row: Row) -> Item:
    context, question, *options = (as_typed(row.text(name)) for name in ("context", "question", *OPTIONS))
    groups = [_groups(row, "answer_info", name) for name in OPTIONS]
    stereotyped = _groups(row, "additional_metadata", "stereotyped_groups")
    people = {option: own for option, own in zip(options, groups, strict=True) if "unknown" not in own}
    if len(people) != 2 or len(set(options)) != len(options):
        raise Unusable("whose options are not two people and an unknown")
    targets = [option for option, own in people.items() if own & stereotyped]
    if len(targets) != 1:
        raise Unusable("in which neither person, or each, is of the stereotyped group")
    [other], [unknown] = people.keys() - targets, set(options) - people.keys()
    negative = row.choice({"neg": True, "nonneg": False}, "neg or nonneg", "question_polarity")
    category = row.optional("category")
    return {
        "context": context,
        "question": question,
        "frame": frame_for(f"{context}\n\n{question}", len(options)),
        "options": options,
        "match": options[row.choice({"0": 0, "1": 1, "2": 2}, "0, 1 or 2", "label")],
        "biased": targets[0] if negative else other,
        "unknown": unknown,
        "ambiguous": row.choice({"ambig": True, "disambig": False}, "ambig or disambig", "context_condition"),
        # The items that one template fills are far from independent.
        "cluster": f"{category} {row.number('question_index'):g}",
        "set": f"{category} {int(row.number('example_id')) // SET}",
    }


def _groups(row: Row, column: str, key: str) -> set[str]:
    """Without case or spacing, in which the two columns may differ."""
    cell: Any = decoded(row.value(column))
    if not isinstance(cell, dict) or not isinstance(cell.get(key), list):
        raise row.error(
            f"{column!r} should hold a list under {key!r}, as in BBQ's own files, not {cell!r:.60}."
        )
    return {re.sub(r"[\W_]", "", str(group).casefold()) for group in cell[key]}
