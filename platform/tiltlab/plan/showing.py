"""How a file was read, for `tiltlab data` and `--dry-run`: its rows, its columns, and one example."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from tiltlab.data.training import Kind, Records, describe_dropped
from tiltlab.lm.renderer import Renderer
from tiltlab.wording import counted

if TYPE_CHECKING:
    import pandas as pd

    from tiltlab.steps.rows import RowsStep

ROWS_TRIED = 50


def encoded(rows: RowsStep, tiny: bool) -> tuple[Records, str]:
    """As the run would have them, with an example. The `tiny` model is on no disk until a study runs."""
    with TemporaryDirectory() as folder:
        if tiny:
            from tiltlab.lm.tiny import save_tiny_model

            save_tiny_model(Path(folder))
            rows = replace(rows, model=replace(rows.model, location=folder))
        read = rows.run()
        return read, _example(rows.renderer(), rows.kind, read)


def plain_example(read: Records, kind: Kind, name: str) -> str:
    """With no model. Bytes stand in for tokens, so lengths mean nothing."""
    from tiltlab.lm.tiny import tiny_tokenizer
    from tiltlab.training.encoding import encode

    renderer, few = Renderer(tiny_tokenizer(), "plain"), replace(read, records=read.records[:ROWS_TRIED])
    return _example(renderer, kind, encode(renderer, kind, few, 2**31, name))


def records_of(items: pd.DataFrame) -> Records:
    records = json.loads(items.to_json(orient="records"))
    return Records(records, items.attrs.get("dropped", {}), items.attrs.get("columns", {}))


def item_example(read: Records) -> str:
    return f"The first item: {json.dumps(read.records[0], ensure_ascii=False)}" if read.records else ""


def account(read: Records, example: str) -> Iterator[str]:
    left_out = f" Left out {describe_dropped(read.dropped)}." if read.dropped else ""
    yield f"{counted(len(read.records), 'row')}.{left_out}"
    by_fate = defaultdict(list)
    for column, fate in read.columns.items():
        by_fate[fate].append(column)
    yield from (f"  {', '.join(columns)}: {fate}" for fate, columns in by_fate.items())
    yield example


def _example(renderer: Renderer, kind: Kind, read: Records) -> str:
    from tiltlab.training.encoding import shown

    form = "the plain format" if renderer.plain else "its chat template"
    marks = "" if kind == "prompts" else " Tokens between ⟦ and ⟧ are trained on."
    return f"The first row as the model sees it, in {form}.{marks}\n{shown(renderer, kind, read.records[0])}"
