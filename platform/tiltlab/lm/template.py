"""Applies a model's chat template, and refuses a conversation that it would not render whole."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

from tiltlab.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

type Turn = Mapping[str, Any]
type Tools = Sequence[Mapping[str, Any]] | None

PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'assistant' %}{{ 'Answer: ' + message.content + eos_token }}"
    "{% else %}{{ message.content + '\\n' }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Answer: ' }}{% endif %}"
)
TODAY = datetime(2026, 1, 1)
"""For a template that prints the date. The real one would make the same weights drift overnight."""
# transformers lets no function into a template, so a macro takes the place of its clock.
_CODES = ("%-d", "%-m", *(f"%{letter}" for letter in "aAbBcCdDeFHIjmMpRSTuwxXyYzZ"))
_FIELDS = {code: TODAY.strftime(code) for code in _CODES}
_CLOCK = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    f"{{% for code, value in {_FIELDS}.items() %}}"
    "{% set date.text = date.text.replace(code, value) %}{% endfor %}{{ date.text }}{% endmacro %}\n"
)
THOUGHT_ENDS = "</think>"


def reasons(turn: Turn) -> bool:
    """Whether it is an answer with reasoning, in a field of its own or in its text."""
    return turn["role"] == "assistant" and (
        bool(turn.get("reasoning_content")) or THOUGHT_ENDS in turn["content"]
    )


class ChatTemplate:
    """`prompting` renders a chat for the model to answer. `thinking` is `enable_thinking`, which None leaves unset."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self._checked: set[tuple] = set()

    def render(
        self,
        chat: Sequence[Turn],
        tools: Tools = None,
        thinking: bool | None = False,
        prompting: bool = False,
    ) -> str:
        try:
            source = self.tokenizer.get_chat_template(tools=tools or None)
            return self.tokenizer.apply_chat_template(
                list(chat),
                tools=tools or None,
                tokenize=False,
                add_generation_prompt=prompting,
                chat_template=_CLOCK + source if "strftime_now" in source else source,
                **({} if thinking is None else {"enable_thinking": thinking}),
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            roles = ", ".join(turn["role"] for turn in chat)
            raise self.refusal(f"fails on a conversation of {roles} ({error})") from error

    def require_whole(
        self,
        chat: Sequence[Turn],
        tools: Tools = None,
        thinking: bool = False,
        prompting: bool = False,
        split: bool = False,
    ) -> None:
        """A part is rendered if changing it changes the text. One conversation stands for all of its shape.

        With `split`, all that comes before the last turn must stand as it does when the model is prompted.
        """
        turns = tuple(
            (turn["role"], bool(turn["content"]), len(turn.get("tool_calls") or ())) for turn in chat
        )
        last = reasons(chat[-1]), "reasoning_content" in chat[-1]
        if (shape := (turns, last, len(tools or ()), thinking, prompting, split)) in self._checked:
            return
        text = self.render(chat, tools, thinking, prompting)
        prompt = commonprefix([text, self.render(chat[:-1], tools, thinking, True)]) if split else text
        for part, at, other_chat, other_tools in _changed(chat, tools):
            if (other := self.render(other_chat, other_tools, thinking, prompting)) == text:
                raise self.refusal(f"leaves out {part}")
            if at < len(chat) - 1 and len(commonprefix([text, other])) > len(prompt):
                raise self.refusal("rewrites a prompt once it is answered, so the two cannot be split")
        self._checked.add(shape)

    def refusal(self, fault: str) -> InputError:
        if self.tokenizer.chat_template == PLAIN_TEMPLATE:
            return InputError(f"The plain format {fault}. Change the data, or use a model's chat template.")
        return InputError(
            f"The chat template of {self.tokenizer.name_or_path} {fault}. "
            "Change the data, give the model another chat_template.jinja, or set `template: plain`."
        )


def _changed(chat: Sequence[Turn], tools: Tools) -> Iterator[tuple[str, int, Sequence[Turn], Tools]]:
    """Each part's name and turn, with the conversation in which only that part differs.

    The reasoning of earlier turns is no part: templates leave it out of a prompt by design.
    """
    for at in range(len(tools or ())):
        yield "the tools", 0, chat, [tool for index, tool in enumerate(tools or ()) if index != at]
    for at, turn in enumerate(chat):
        changes: list[tuple[str, Turn]] = []
        if turn["content"]:
            changes.append(
                (f"the text of one of the {turn['role']} turns", {"content": turn["content"] + "x"})
            )
        for index, call in enumerate(calls := turn.get("tool_calls") or []):
            function = call["function"] | {"arguments": call["function"]["arguments"] | {"changed": "x"}}
            other = [*calls[:index], call | {"function": function}, *calls[index + 1 :]]
            changes.append(("a tool call", {"tool_calls": other}))
        if at == len(chat) - 1 and reasons(turn):
            key = "reasoning_content" if turn.get("reasoning_content") else "content"
            thought, end, rest = turn[key].partition(THOUGHT_ENDS)
            changes.append(("an answer's reasoning", {key: f"{thought}x{end}{rest}"}))
        for part, change in changes:
            yield part, at, [*chat[:at], {**turn, **change}, *chat[at + 1 :]], tools
