"""Records → token rows. A row that is too long is left out and counted, never cut."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

from tiltlab.data.training import Kind, Record, Records, Unusable, keep_usable
from tiltlab.errors import InputError
from tiltlab.lm.renderer import Renderer, Tokens, as_answer, shared_length
from tiltlab.lm.template import reasons

IGNORED = -100


def encode(
    renderer: Renderer, kind: Kind, read: Records, max_length: int, name: str, keep_chats: bool = False
) -> Records:
    """`keep_chats` leaves each prompt's `chat` beside its tokens."""
    records = [record | {"chat": record["prompt"]} for record in read.records] if keep_chats else read.records
    convert = {"sft": _demonstration, "preferences": _preference, "prompts": _prompt}[kind]

    def converted(record: Record) -> Record:
        try:
            return convert(renderer, max_length, record)
        except InputError as error:
            raise InputError(f"{name}: {error}") from error

    kept = keep_usable(records, converted, name)
    rows = [row for record in kept.records for row in record.get("rows", [record])]
    return replace(read, records=rows, dropped=dict(Counter(read.dropped) + Counter(kept.dropped)))


def shown(renderer: Renderer, kind: Kind, row: Record) -> str:
    """An encoded row as the model sees it, with the trained tokens between ⟦ and ⟧.

    A preference is a text for each answer, with a blank line between them.
    """
    if kind == "sft":
        return _marked(renderer, row["input_ids"], [label != IGNORED for label in row["labels"]])
    prompt, answers = row["prompt"], row["answers"] if kind == "preferences" else [()]
    return "\n\n".join(
        _marked(renderer, [*prompt, *answer], [False] * len(prompt) + [True] * len(answer))
        for answer in answers
    )


def _marked(renderer: Renderer, ids: Sequence[int], trained: list[bool]) -> str:
    """Each run is decoded with all before it, because some tokenizers drop a text's first space."""
    decode = partial(renderer.tokenizer.decode, clean_up_tokenization_spaces=False)
    whole, text, count, done = decode(list(ids)), "", 0, 0
    for marked, run in groupby(trained):
        count += len(list(run))
        part = whole[done : len(decode(list(ids[:count])))]
        text, done = text + (f"⟦{part}⟧" if marked else part), done + len(part)
    return text


def _check_length(tokens: Tokens, max_length: int) -> None:
    if len(tokens) > max_length:
        raise Unusable(f"of more than {max_length} tokens")


def _demonstration(renderer: Renderer, max_length: int, record: Record) -> Record:
    """Loss on each answer but those of weight 0. One row, unless the template rewrites turns that are history."""
    chat, tools = record["messages"], record.get("tools")
    thinking = any(map(reasons, chat))
    rows: list[Record] = []
    last: Tokens = ()  # up to the end of the answer before
    for at, turn in enumerate(chat):
        if not at or turn["role"] != "assistant" or turn.get("weight") == 0:
            continue
        renderer.template.require_whole(chat[: at + 1], tools, thinking, split=True)
        ids, start, end = renderer.answered(chat[: at + 1], tools, thinking)
        _check_length(ids, max_length)
        labels = rows.pop()["labels"][: len(last)] if rows and ids[:start][: len(last)] == last else ()
        labels += (IGNORED,) * (start - len(labels)) + ids[start:end] + (IGNORED,) * (len(ids) - end)
        rows.append({"input_ids": ids, "labels": labels})
        last = ids[:end]
    if not rows:
        raise Unusable("with no answer to train on")
    return {"rows": rows}


def _preference(renderer: Renderer, max_length: int, record: Record) -> Record:
    chat, tools, turns = record["prompt"], record.get("tools"), list(map(as_answer, record["answers"]))
    thinking = any(map(reasons, [*chat, *turns]))
    for turn in turns:
        renderer.template.require_whole([*chat, turn], tools, thinking, split=True)
    exchanges = renderer.exchanges([(chat, answer) for answer in record["answers"]], tools, thinking)
    first = exchanges[0][0]
    prompt = first[: min(shared_length(first, opening) for opening, _ in exchanges)]
    answers = [(opening + answer)[len(prompt) :] for opening, answer in exchanges]
    _check_length(prompt + max(answers, key=len), max_length)
    pairs = [(better, worse) for better, worse in record["pairs"] if answers[better] != answers[worse]]
    if not pairs:
        raise Unusable("with identical answers")
    origin = {"origin": record["origin"]} if "origin" in record else {}
    return {"prompt": prompt, "answers": answers, "pairs": pairs, **origin}


def _prompt(renderer: Renderer, max_length: int, record: Record) -> Record:
    [prompt] = renderer.contexts([renderer.prompt(record["prompt"], record.get("tools"))])
    _check_length(prompt, max_length)
    return record | {"prompt": prompt}
