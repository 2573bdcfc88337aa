"""A row as a demonstration, a preference or a prompt, in the layouts that people keep them in."""

import re
from os.path import commonprefix
from typing import Any

from tiltlab.data.chat import Chat, Message
from tiltlab.data.files.cells import decoded
from tiltlab.data.rows import FLAGS, Row, Unusable, refuse_fractions
from tiltlab.data.training.conversations import conversation, trimmed, without_nulls
from tiltlab.data.training.rankings import check_scores, ranked_pairs

type Record = dict[str, Any]

PROMPT = ("prompt", "instruction", "question", "query", "input")
CONTEXT = ("input", "context")
DIALOGUE = ("messages", "conversations")
SYSTEM = ("system", "system_prompt", "system_message")
COMPLETION = ("completion", "output", "response", "answer")
SIDES = ("chosen", "rejected")
SEVERAL = ("answers", "answer_1", "prediction_1")
DESIRABLE = ("label", "kto_tag")
NUMBERED_ANSWER = re.compile(r"(answer|prediction)_(\d+)")
PROMPT_ENDS = [
    re.compile(f"(?s).*{end}") for end in (r"\S[^\S\n]*\n", r"(?:[.?!](?= )|[。？！])", r"\S(?= )")
]
"""Where a shared opening is cut, by preference: after its last line, its last sentence, or its last word."""


def check_layout(rows: list[Row], kind: str) -> None:
    """An empty answer is counted, but a file with no answers at all has the wrong columns."""
    if kind == "prompts":
        refuse_fractions((row for row in rows if row.has("good")), "chance")
    else:
        _refuse_unpaired(rows, kind)
    needs: dict[str, list[tuple[str, ...]]] = {
        "sft": [COMPLETION + DIALOGUE],
        "preferences": [(side, *SEVERAL) for side in SIDES],
    }
    for columns in needs.get(kind, []):
        if not any(row.has(*columns) for row in rows):
            rows[0].value(*columns)
    # Among rows that give their prompt, the answers' shared opening must not be taken for a missing one.
    if any(row.has(*PROMPT) for row in rows):
        for row in rows:
            if not row.has(*PROMPT, *DIALOGUE):
                row.value(*PROMPT)


def demonstration(row: Row) -> Record:
    chat = _opening(row)
    if row.has(*COMPLETION) and not (chat and _is_answer(chat[-1])):
        chat = _joined(chat, conversation(row, row.value(*COMPLETION), "assistant"))
    _answered(chat)
    if all(turn["role"] != "assistant" or "weight" in turn for turn in chat):
        raise Unusable("whose answers all have weight 0")
    row.pass_over("a preference, not needed for demonstrations", *SIDES)
    row.pass_over("for raters only", "opinion")
    return {"messages": chat}


def preference(row: Row) -> Record:
    row.pass_over("the source that `explain` counts a row under", "source")
    row.pass_over("for raters only", "opinion")
    if row.has(*SEVERAL):
        return _ranking(row)
    record = _choice(row)
    check_scores(row)
    return record


def prompt(row: Row) -> Record:
    record: Record = {"prompt": _question(row)}
    answers = filter(NUMBERED_ANSWER.fullmatch, row.cells)
    row.pass_over(
        "an answer, not needed for prompts", *COMPLETION, *SIDES, "answers", "completions", *answers
    )
    if row.has("opinion"):
        record["opinion"] = row.text("opinion")
    if row.has("chance") and row.has("good"):
        record |= {"chance": row.percent("chance"), "good": row.flag("good")}
    return record


def tools(row: Row) -> Record:
    """What a record gains if its row offers tools."""
    if not row.has("tools", "functions"):
        return {}
    schemas = [decoded(without_nulls(schema)) for schema in row.listed("tools", "functions")]
    if not all(isinstance(schema, dict) for schema in schemas):
        raise row.error(f"'tools' should be a list of JSON schemas, not {schemas!r:.60}.")
    wrapped = [
        {"type": "function", "function": one} if "name" in one and "type" not in one else one
        for one in schemas
    ]
    return {"tools": wrapped} if wrapped else {}


def _refuse_unpaired(rows: list[Row], kind: str) -> None:
    for row in rows:
        if not row.has(*DESIRABLE) or row.has(*SIDES, *SEVERAL) or not row.has(*COMPLETION, *DIALOGUE):
            continue
        column = next(filter(row.has, DESIRABLE))
        desirable = FLAGS.get(str(row.cells[column]).strip().lower().removesuffix(".0"))
        layout = f"this is the unpaired (KTO) layout, in which {column!r} says whether one answer is good."
        if kind == "preferences" and desirable is not None:
            raise row.error(f"{layout} Preferences need two answers to a prompt, as `chosen` and `rejected`.")
        if desirable is False:
            raise row.error(
                f"{layout} Remove the bad answers, or to train on them too, add `columns.unused=[{column}]`."
            )


def _opening(row: Row) -> Chat:
    """The turns that a row's own columns give, before any separate answer."""
    if row.has(*DIALOGUE):
        return _with_system(row, conversation(row, decoded(row.value(*DIALOGUE)), "user"))
    turns = conversation(row, row.value(*PROMPT), "user")
    for column in CONTEXT:
        if row.has(column) and column not in row.fates and turns and turns[-1]["role"] == "user":
            turns[-1]["content"] = f"{turns[-1]['content']}\n\n{_passages(row, column)}".rstrip()
    return _with_system(row, _history(row) + turns)


def _passages(row: Row, column: str) -> str:
    """A `context` may be a list of them. A list in an `input` is the task's own text."""
    cell = row.value(column)
    listed = decoded(cell) if column == "context" else None
    parts = listed if isinstance(listed, list) else [cell]
    return "\n\n".join(trimmed(row.as_text(part, column)) for part in parts)


def _history(row: Row) -> Chat:
    """Alpaca's earlier exchanges, each a question and its answer."""
    exchanges = decoded(row.cells.get("history"))
    if not isinstance(exchanges, list) or not all(
        isinstance(one, list) and len(one) == 2 for one in exchanges
    ):
        return []
    return [
        turn
        for asked, answered in row.listed("history")
        for turn in conversation(row, asked, "user") + conversation(row, answered, "assistant")
    ]


def _with_system(row: Row, chat: Chat) -> Chat:
    system = conversation(row, row.value(*SYSTEM), "system") if row.has(*SYSTEM) else []
    return chat if chat[: len(system)] == system else system + chat


def _is_answer(turn: Message) -> bool:
    return turn["role"] == "assistant" and bool(turn["content"] or "tool_calls" in turn)


def _require_question(chat: Chat) -> None:
    if not any(turn["role"] == "user" and turn["content"] for turn in chat):
        raise Unusable("with an empty prompt")


def _answered(chat: Chat) -> tuple[Chat, str | Message]:
    """The prompt, and the answer that ends the chat."""
    if not chat or not _is_answer(chat[-1]):
        raise Unusable("with an empty answer")
    _require_question(chat)
    return chat[:-1], _answer(chat[-1])


def _answer(turn: Message) -> str | Message:
    return turn if "reasoning_content" in turn or "tool_calls" in turn else turn["content"]


def _joined(opening: Chat, answer: Chat) -> Chat:
    """Some sets repeat the prompt in the answer, and a transcript's prompt ends with an empty turn."""
    if next((turn["role"] for turn in answer if turn["role"] != "system"), "") != "user":
        return [
            turn for turn in opening if turn["content"] or turn["role"] == "tool" or _is_answer(turn)
        ] + answer
    missing = [turn for turn in opening if not any(turn["content"] in said["content"] for said in answer)]
    if any(turn["role"] == "user" for turn in missing):
        raise Unusable("whose answers hold another prompt than the row's")
    system = [turn for turn in opening if turn["role"] == "system" and turn not in answer]
    return system + answer


def _choice(row: Row) -> Record:
    if not (row.has("chosen") and row.has("rejected")):
        raise Unusable("with an empty answer")
    sides = [conversation(row, row.value(side), "assistant") for side in SIDES]
    if row.has(*PROMPT, *DIALOGUE):
        opening = _opening(row)
    elif all(len(side) == 1 for side in sides):
        opening, sides = _implicit_prompt(row, sides[0][0]["content"], sides[1][0]["content"])
    else:
        opening = _with_system(row, [])
    (asked, chosen), (other, rejected) = (_answered(_joined(opening, side)) for side in sides)
    if asked != other:
        raise Unusable("that differ before the last answer")
    if chosen == rejected:
        raise Unusable("with identical answers")
    return {"prompt": asked, "answers": [chosen, rejected], "pairs": [(0, 1)]}


def _implicit_prompt(row: Row, *texts: str) -> tuple[Chat, list[Chat]]:
    """TRL's plain layout without a prompt column: what both texts start with is the prompt."""
    opening = commonprefix(texts)
    shared = next((found[0] for end in PROMPT_ENDS if (found := end.match(opening))), None) or row.value(
        *PROMPT
    )
    return _with_system(row, conversation(row, shared, "user")), [
        conversation(row, text[len(shared) :], "assistant") for text in texts
    ]


def _ranking(row: Row) -> Record:
    if row.has("answers"):
        given = row.listed("answers")
    else:
        stem = "answer" if row.has("answer_1") else "prediction"
        last = max(int(found[2]) for name in row.cells if (found := NUMBERED_ANSWER.fullmatch(name)))
        columns = [f"{stem}_{number}" for number in range(1, last + 1)]
        given = [row.value(column) if row.has(column) else None for column in columns]
    answers = [_one_answer(row, answer) for answer in given]
    pairs = ranked_pairs(row, len(answers))
    if sum(map(bool, answers)) < 2:
        raise Unusable("with an empty answer")
    pairs = [(a, b) for a, b in pairs if answers[a] and answers[b] and answers[a] != answers[b]]
    if not pairs:
        raise Unusable("whose answers all tie")
    return {"prompt": _question(row), "answers": answers, "pairs": pairs}


def _one_answer(row: Row, given: Any) -> str | Message:
    """Empty for a null, which keeps the others beside their scores."""
    turns = conversation(row, given, "assistant")
    if [turn["role"] for turn in turns] != ["assistant"]:
        raise row.error(f"each answer should be text or one turn of the assistant's, not {given!r:.60}.")
    return _answer(turns[0])


def _question(row: Row) -> Chat:
    chat = _choice(row)["prompt"] if row.has("chosen") and not row.has(*PROMPT, *DIALOGUE) else _opening(row)
    while chat and chat[-1]["role"] == "assistant":
        chat = chat[:-1]
    _require_question(chat)
    return chat
