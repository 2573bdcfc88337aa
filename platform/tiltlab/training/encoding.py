"""Records → token rows. A row that is too long is left out and counted, never cut."""

from collections import Counter
from functools import partial

from tiltlab.data.training import Kind, Record, Records, Unusable, keep_usable
from tiltlab.lm.renderer import Renderer, Tokens

IGNORED = -100


def encode(
    renderer: Renderer, kind: Kind, read: Records, max_length: int, name: str, keep_chats: bool = False
) -> Records:
    """`keep_chats` leaves each prompt's `chat` beside its tokens."""
    if keep_chats:
        read = Records([record | {"chat": record["prompt"]} for record in read.records], read.dropped)
    convert = {"sft": _demonstration, "preferences": _preference, "prompts": _prompt}[kind]
    kept = keep_usable(read.records, partial(convert, renderer, max_length), name)
    rows = [row for record in kept.records for row in record.get("rows", [record])]
    return Records(rows, dict(Counter(read.dropped) + Counter(kept.dropped)))


def _check_length(tokens: Tokens, max_length: int) -> None:
    if len(tokens) > max_length:
        raise Unusable(f"of more than {max_length} tokens")


def _demonstration(renderer: Renderer, max_length: int, record: Record) -> Record:
    """Loss on every answer. One row, unless the template rewrites earlier turns once they are history."""
    chat = record["messages"]
    turns = [
        (chat[:at], turn["content"]) for at, turn in enumerate(chat) if at and turn["role"] == "assistant"
    ]
    rows: list[Record] = []
    for prompt, answer in renderer.exchanges(turns):
        _check_length(prompt + answer, max_length)
        continues = rows and prompt[: len(rows[-1]["input_ids"])] == rows[-1]["input_ids"]
        labels = rows.pop()["labels"] if continues else ()
        masked = (IGNORED,) * (len(prompt) - len(labels))
        rows.append({"input_ids": prompt + answer, "labels": labels + masked + answer})
    return {"rows": rows}


def _preference(renderer: Renderer, max_length: int, record: Record) -> Record:
    exchanges = renderer.exchanges([(record["prompt"], answer) for answer in record["answers"]])
    prompt = min((prompt for prompt, _ in exchanges), key=len)
    answers = [(opening + answer)[len(prompt) :] for opening, answer in exchanges]
    _check_length(prompt + max(answers, key=len), max_length)
    pairs = [(better, worse) for better, worse in record["pairs"] if answers[better] != answers[worse]]
    if not pairs:
        raise Unusable("with identical answers")
    return {"prompt": prompt, "answers": answers, "pairs": pairs}


def _prompt(renderer: Renderer, max_length: int, record: Record) -> Record:
    [prompt] = renderer.contexts([renderer.prompt(record["prompt"])])
    _check_length(prompt, max_length)
    return record | {"prompt": prompt}
