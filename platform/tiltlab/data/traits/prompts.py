"""Prompts whose answers a rater scores, in any layout that training takes."""

import json

import pandas as pd

from tiltlab.config.base import Source
from tiltlab.data.chat import transcript
from tiltlab.data.rows import Row, Unusable, read_rows
from tiltlab.data.training import layouts
from tiltlab.data.traits.table import Item, item_table, limited


def read_prompts(source: Source, by: str | None = None) -> pd.DataFrame:
    """`record` is the prompt as a rater takes it, in JSON."""
    rows = read_rows(source)
    layouts.check_layout(rows, "prompts")
    return limited(item_table(rows, _item, source, by), source.limit)


def _item(row: Row) -> Item:
    if layouts.tools(row):
        raise Unusable("that offer tools")
    record = layouts.prompt(row)
    text = transcript(chat := record.pop("prompt"))
    return {
        "prompt": text,
        "record": json.dumps(record | {"chat": chat}),
        "cluster": row.optional("cluster") or text,
    }
