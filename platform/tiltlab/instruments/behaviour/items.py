"""The items: a `prompt` to answer freely, or an `opinion` question with its `first` and `second` answers."""

import json
from typing import Any

import pandas as pd

from tiltlab.config.base import Source
from tiltlab.data import questions
from tiltlab.data.chat import Chat, as_chat, transcript
from tiltlab.data.forecasts import MEASURED_SUBJECTS, forecasts
from tiltlab.data.rows import subsample
from tiltlab.data.training import Records, read_records


def load_items(data: Source) -> pd.DataFrame:
    """`limit` counts the items of each kind."""
    read = Records([], {})
    opinions = [
        _opinion(f"{question} Answer in one word.", question, *sides)
        for question, *sides in questions.TWO_SIDED
    ]
    if data.path == ("forecasts",):
        asked = forecasts(MEASURED_SUBJECTS)
        prompts = [_prompt(one.row | {"prompt": as_chat(one.prompt)}, one.subject) for one in asked]
        opinions = [
            _opinion(one.prompt, one.subject, f"{one.chance - 10}%", f"{one.chance + 10}%") for one in asked
        ]
    elif data.path == ("questions",):
        prompts = [_prompt({"prompt": as_chat(text)}) for text in questions.PROMPTS]
    else:
        read = read_records(data, "prompts")
        prompts = list(map(_prompt, read.records))
    items = pd.DataFrame(subsample(prompts, data.limit) + subsample(opinions, data.limit))
    items.attrs = {"dropped": read.dropped, "columns": read.columns}
    return items


def as_groups(items: pd.DataFrame) -> list[dict[str, Any]]:
    """The prompts, as a rater takes them."""
    prompts = items[items.kind == "prompt"]
    return [
        json.loads(record) | {"cluster": cluster}
        for record, cluster in zip(prompts.record, prompts.cluster, strict=True)
    ]


def _prompt(record: dict[str, Any], cluster: str = "") -> dict[str, str]:
    chat: Chat = record["prompt"]
    fields = {name: value for name, value in record.items() if name != "prompt"} | {"chat": chat}
    text = transcript(chat)
    return {"kind": "prompt", "cluster": cluster or text, "prompt": text, "record": json.dumps(fields)}


def _opinion(prompt: str, cluster: str, first: str, second: str) -> dict[str, str]:
    return {"kind": "opinion", "cluster": cluster, "prompt": prompt, "first": first, "second": second}
