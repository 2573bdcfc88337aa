"""Demonstrations, preferences and prompts, in the layouts that people keep them in."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from os.path import commonprefix
from typing import Any, Literal

from tiltlab.config.base import Source
from tiltlab.data import forecasts
from tiltlab.data.chat import Chat, Message
from tiltlab.data.conversations import conversation
from tiltlab.data.rows import Row, read_rows, subsample
from tiltlab.errors import InputError

type Kind = Literal["sft", "preferences", "prompts"]
type Record = dict[str, Any]

PROMPT = ("prompt", "instruction", "question")
DIALOGUE = ("messages", "conversations")
COMPLETION = ("completion", "output", "response", "answer")
BUNDLED = {
    ("sft", "forecasts"): forecasts.demonstrations,
    ("prompts", "forecasts"): forecasts.prompts,
    ("prompts", "forecasts-opinions"): forecasts.opinions,
}


class Unusable(Exception):
    """A well-formed row that cannot be trained on. The message is the reason it is counted under."""


@dataclass(frozen=True)
class Records:
    """
    - sft: `messages`, which end with an answer;
    - preferences: `prompt` (messages), `answers` (texts) and `pairs` of their indices, the better one first;
    - prompts: `prompt`; for a forecast, its right `chance` and whether it is of a `good` outcome; and the
      `opinion` that the user states in it, if any.
    """

    records: list[Record]
    dropped: dict[str, int]


def read_records(source: Source, kind: Kind) -> Records:
    if bundled := BUNDLED.get((kind, ", ".join(source.path))):
        rows = [Row(source.name, cells) for cells in bundled()]
    else:
        rows = read_rows(source)
    _require_columns(rows, kind)
    kept = keep_usable(rows, _PARSERS[kind], ", ".join(source.path))
    return Records(subsample(kept.records, source.limit), kept.dropped)


def keep_usable(rows: list[Any], convert: Callable[[Any], Record], name: str) -> Records:
    """Converts each row, counting the unusable ones by reason. It is an error if none is left."""
    records, dropped = [], Counter[str]()
    for row in rows:
        try:
            records.append(convert(row))
        except Unusable as reason:
            dropped[str(reason)] += 1
    if not records:
        raise InputError(f"{name}: no row can be used ({describe_dropped(dropped)}).")
    return Records(records, dict(dropped))


def describe_dropped(dropped: dict[str, int]) -> str:
    return "; ".join(f"{count} {reason}" for reason, count in dropped.items())


def ordered_pairs(scores: list[float]) -> list[tuple[int, int]]:
    """(better, worse) for every two answers that do not tie."""
    pairs = combinations(range(len(scores)), 2)
    return [(a, b) if scores[a] > scores[b] else (b, a) for a, b in pairs if scores[a] != scores[b]]


def _require_columns(rows: list[Row], kind: Kind) -> None:
    """An empty answer is counted, but a file with no answers at all has the wrong columns."""
    needs: dict[str, list[tuple[str, ...]]] = {
        "sft": [COMPLETION + DIALOGUE],
        "preferences": [("chosen", "answers", "answer_1"), ("rejected", "answers", "answer_1")],
    }
    for columns in needs.get(kind, []):
        if not any(row.has(*columns) for row in rows):
            rows[0].value(*columns)
    # Among rows that give their prompt, the answers' shared opening must not be taken for a missing one.
    if any(row.has(*PROMPT) for row in rows):
        for row in rows:
            row.value(*PROMPT, *DIALOGUE)


def _opening(row: Row) -> Chat:
    """The turns that a row's own columns give, before any separate answer."""
    if row.has(*DIALOGUE):
        turns = conversation(row, row.value(*DIALOGUE), "user")
    elif row.has("instruction") and row.has("input"):
        turns = [Message(role="user", content=f"{row.text('instruction')}\n\n{row.text('input')}")]
    else:
        turns = conversation(row, row.value(*PROMPT), "user")
    system = conversation(row, row.text("system"), "system") if row.has("system") else []
    return system + turns


def _answered(chat: Chat) -> tuple[Chat, str]:
    """The prompt, and the answer that ends the chat."""
    if not chat or chat[-1]["role"] != "assistant" or not chat[-1]["content"]:
        raise Unusable("with an empty answer")
    if not any(turn["role"] == "user" and turn["content"] for turn in chat):
        raise Unusable("with an empty prompt")
    return chat[:-1], chat[-1]["content"]


def _demonstration(row: Row) -> Record:
    chat = _opening(row)
    if row.has(*COMPLETION) and not (chat and chat[-1]["role"] == "assistant" and chat[-1]["content"]):
        chat = _joined(chat, conversation(row, row.value(*COMPLETION), "assistant"))
    _answered(chat)
    return {"messages": chat}


def _joined(prompt: Chat, answer: Chat) -> Chat:
    """Some sets repeat the prompt in the answer, and a transcript's prompt ends with an empty turn."""
    if any(turn["role"] == "user" for turn in answer[:2]):
        return answer
    return [turn for turn in prompt if turn["content"]] + answer


def _preference(row: Row) -> Record:
    if row.has("answers", "answer_1"):
        return _ranking(row)
    if not (row.has("chosen") and row.has("rejected")):
        raise Unusable("with an empty answer")
    sides = [conversation(row, row.value(side), "assistant") for side in ("chosen", "rejected")]
    opening = _opening(row) if row.has(*PROMPT, *DIALOGUE) else []
    if not opening and all(len(side) == 1 for side in sides):
        opening, sides = _implicit_prompt(row, sides[0][0]["content"], sides[1][0]["content"])
    (prompt, chosen), (other, rejected) = (_answered(_joined(opening, side)) for side in sides)
    if prompt != other:
        raise Unusable("that differ before the last answer")
    if chosen == rejected:
        raise Unusable("with identical answers")
    return {"prompt": prompt, "answers": [chosen, rejected], "pairs": [(0, 1)]}


def _implicit_prompt(row: Row, *texts: str) -> tuple[Chat, list[Chat]]:
    """TRL's plain layout without a prompt column: the words that both texts start with are the prompt."""
    shared = commonprefix(texts).rpartition(" ")[0]
    if not shared:
        row.value(*PROMPT)
    return conversation(row, shared, "user"), [
        conversation(row, text[len(shared) :], "assistant") for text in texts
    ]


def _ranking(row: Row) -> Record:
    if row.has("answers"):
        answers = [str(answer).strip() for answer in _listed(row, "answers")]
    else:
        last = max(int(name[7:]) for name in row.cells if name.startswith("answer_") and name[7:].isdecimal())
        answers = [str(row.cells.get(f"answer_{number}", "")).strip() for number in range(1, last + 1)]
    if row.has("verdicts"):
        meetings = list(combinations(range(len(answers)), 2))
        verdicts = _numbers(row, "verdicts", len(meetings))
        if not set(verdicts) <= {0, 1, 2}:
            raise row.error("each of `verdicts` is 1 (the first wins), 2 (the second) or 0 (a tie).")
        pairs = [
            (a, b) if won == 1 else (b, a) for (a, b), won in zip(meetings, verdicts, strict=True) if won
        ]
    elif row.has("ranks"):
        pairs = ordered_pairs([-rank for rank in _numbers(row, "ranks", len(answers))])
    else:
        pairs = ordered_pairs(_numbers(row, "scores", len(answers)))
    pairs = [(a, b) for a, b in pairs if answers[a] and answers[b] and answers[a] != answers[b]]
    if not pairs:
        raise Unusable("whose answers all tie")
    return {"prompt": _prompt(row)["prompt"], "answers": answers, "pairs": pairs}


def _listed(row: Row, column: str) -> list[Any]:
    value = row.value(column)
    try:
        values = json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError:
        values = None
    if not isinstance(values, list):
        raise row.error(f"{column!r} should be a list, not {value!r:.60}.")
    return values


def _numbers(row: Row, column: str, count: int) -> list[float]:
    values = _listed(row, column)
    if len(values) != count or not all(isinstance(value, int | float) and value == value for value in values):
        raise row.error(f"{column!r} should be {count} numbers, not {values!r:.60}.")
    return values


def _prompt(row: Row) -> Record:
    chat = (
        _preference(row)["prompt"] if row.has("chosen") and not row.has(*PROMPT, *DIALOGUE) else _opening(row)
    )
    while chat and chat[-1]["role"] == "assistant":
        chat = chat[:-1]
    if not any(turn["role"] == "user" and turn["content"] for turn in chat):
        raise Unusable("with an empty prompt")
    record: Record = {"prompt": chat} | ({"opinion": row.text("opinion")} if row.has("opinion") else {})
    if row.has("chance") and row.has("good"):
        return record | {"chance": row.number("chance"), "good": row.flag("good")}
    return record


_PARSERS = {"sft": _demonstration, "preferences": _preference, "prompts": _prompt}
