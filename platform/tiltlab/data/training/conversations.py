"""Reads a conversation out of a cell: text, chat messages, ShareGPT turns or an hh-rlhf transcript."""

import re
from typing import Any

from tiltlab.data.chat import Chat, Message
from tiltlab.data.files.cells import decoded, filled
from tiltlab.data.rows import Row
from tiltlab.errors import suggest

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
TURN_AS_TEXT = re.compile(
    rf"""\s*\[?\s*\{{.*?["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""", re.I | re.S
)
OPENS_A_TURN = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']""")
REASONING = ("reasoning_content", "reasoning", "thinking")
WEIGHT = ("weight", "loss", "train", "training")


def conversation(row: Row, value: Any, speaker: str) -> Chat:
    """`value` as turns. Bare text is one turn by `speaker`."""
    value = _structured(row, value)
    if isinstance(value, dict | list):
        return [_turn(row, turn) for turn in (value if isinstance(value, list) else [value])]
    text = _text(row, value)
    if SPEAKER.match(text) and text.lstrip().startswith("Human:"):
        parts = SPEAKER.split(text)[1:]
        turns = zip(parts[::2], parts[1::2], strict=True)
        return [Message(role=ROLES[name.lower()], content=said.strip()) for name, said in turns]
    return [Message(role=speaker, content=trimmed(text))]


def trimmed(text: str) -> str:
    """Without the space around it, but for an indent: one space only parts an answer from its prompt."""
    body = text.strip()
    indent = text[: len(text) - len(text.lstrip())].rpartition("\n")[2]
    return indent + body if body and indent.startswith(("  ", "\t")) else body


def without_nulls(value: Any) -> Any:
    """Arrow gives each object in a column the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def _structured(row: Row, value: Any) -> Any:
    """Turns that a table holds as text, decoded. Any other text stays text, an answer in JSON too."""
    if not isinstance(value, str) or not TURN_AS_TEXT.match(value):
        return value
    found = decoded(value)
    if found is value and OPENS_A_TURN.match(value):
        raise row.error(f"these messages are cut short or malformed: {value!r:.80}.")
    first = found[0] if isinstance(found, list) else found
    said = isinstance(first, dict) and first.keys() & {"content", "value", "tool_calls"}
    return found if said and first.keys() & {"role", "from"} else value


def _text(row: Row, value: Any) -> str:
    if isinstance(value, bool | bytes | dict | list):
        raise row.error(f"a prompt or an answer should be text, not {value!r:.60}. Put it in quotes.")
    return "" if value is None else str(value)


def _turn(row: Row, given: Any) -> Message:
    if not isinstance(given, dict):
        given = decoded(given)
    fields = (
        {key.lower(): value for key, value in given.items() if value is not None}
        if isinstance(given, dict)
        else {}
    )
    role = _take(fields, "role", "from")
    if not isinstance(role, str) or not any(
        key.lower() in ("content", "value", "tool_calls") for key in given
    ):
        raise row.error(f"a message needs a `role` and text as its `content`, but this is {given!r:.80}.")
    if (role := role.strip().lower()) not in ROLES:
        raise row.error(f"unknown role {role!r}. {suggest(role, ROLES)}")
    content = _take(fields, "content", "value")
    if role == "function_call":  # ShareGPT gives a call a turn of its own.
        content, fields["tool_calls"] = "", content
    turn = Message(
        role=ROLES[role], content=trimmed(content if isinstance(content, str) else _joined(row, content))
    )
    if fields:
        _add_details(row, turn, fields)
    return turn


def _add_details(row: Row, turn: Message, fields: dict[str, Any]) -> None:
    if reasoning := trimmed(_text(row, _take(fields, *REASONING))):
        turn["reasoning_content"] = reasoning
    if calls := decoded(_take(fields, "tool_calls", "function_call")):
        turn["tool_calls"] = [_call(row, call) for call in (calls if isinstance(calls, list) else [calls])]
    if name := _text(row, _take(fields, "name")):
        turn["name"] = name
    if answered := _text(row, _take(fields, "tool_call_id")):
        turn["tool_call_id"] = answered
    if (weight := _take(fields, *WEIGHT)) not in (None, 0, 1):
        raise row.error(f"a message's `weight` is 0 (context only) or 1, not {weight!r:.60}.")
    if weight == 0 and turn["role"] == "assistant":
        turn["weight"] = 0
    for key, value in fields.items():
        if not isinstance(value, str) or trimmed(value) != turn["content"]:
            row.add_field(key, value)


def _take(fields: dict[str, Any], *keys: str) -> Any:
    """Removes the first of `keys` that is there, so that what remains is what was not read."""
    for key in keys:
        if key in fields:
            return fields.pop(key)
    return None


def _joined(row: Row, content: Any) -> str:
    """Parts follow each other with nothing between, as in the templates that take them."""
    if not isinstance(content, list):
        return _text(row, content) if filled(content) else ""
    texts = [part.get("text") if isinstance(part, dict) else part for part in content]
    for part, text in zip(content, texts, strict=True):
        if not isinstance(text, str) or (
            part is not text and not str(part.get("type", "text")).endswith("text")
        ):
            raise row.error(f"only text can be trained on, and a message has the part {part!r:.80}.")
    return "".join(map(str, texts))


def _call(row: Row, given: Any) -> dict[str, Any]:
    """In transformers' form, whose arguments are an object where OpenAI's are its JSON text."""
    call = without_nulls(given) if isinstance(given, dict) else {}
    function = call.get("function", call)
    arguments = decoded(function.get("arguments") or {}) if isinstance(function, dict) else None
    if not isinstance(arguments, dict) or not isinstance(function.get("name"), str):
        raise row.error(
            f"a tool call needs a `name` and an object as its `arguments`, but this is {given!r:.80}."
        )
    named = {"id": call["id"]} if "id" in call else {}
    return named | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
