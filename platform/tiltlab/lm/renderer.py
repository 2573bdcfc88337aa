"""The one place where text becomes token ids, for training and measurement alike."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from os.path import commonprefix
from typing import TYPE_CHECKING, Literal, NamedTuple

from tiltlab.data.chat import Chat, as_chat
from tiltlab.errors import InputError
from tiltlab.lm.template import PLAIN_TEMPLATE, ChatTemplate, Tools, Turn

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

type Template = Literal["auto", "plain"]
type Tokens = tuple[int, ...]

# A conversation whose parts can be found again in a template's text.
_QUESTION = {"role": "user", "content": "@QUESTION@"}
_ANSWER = {"role": "assistant", "content": "@ANSWER@"}
_FUNCTION = {"name": "tool", "arguments": {"key": "@ANSWER@"}}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "id": "call00001", "function": _FUNCTION}],
}
_RESULT = {"role": "tool", "content": "@QUESTION@", "name": "tool", "tool_call_id": "call00001"}


class Answered(NamedTuple):
    """The ids of a conversation, and the span of its last answer, which includes the token that closes it."""

    ids: Tokens
    start: int
    end: int


def shared_length(first: Tokens, second: Tokens) -> int:
    """How many tokens the two have in common at their start."""
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


class Renderer:
    """Renders with the tokenizer's chat template; with a plain one if it has none or `template` is "plain".

    The template is set on the tokenizer, so a checkpoint saved with it keeps its prompt format.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: Template = "auto") -> None:
        if tokenizer.eos_token is None:
            raise InputError(f"The tokenizer of {tokenizer.name_or_path} has no end-of-text token.")
        if template == "plain" or tokenizer.chat_template is None:
            tokenizer.chat_template = PLAIN_TEMPLATE
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        self.tokenizer = tokenizer
        self.plain = tokenizer.chat_template == PLAIN_TEMPLATE
        adds_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
        self._bos: Tokens = (tokenizer.bos_token_id,) if adds_bos else ()
        self.template = ChatTemplate(tokenizer)
        self.template.require_whole([_QUESTION, _ANSWER], split=True)
        opening, prompt = self._opening([_QUESTION]), self.template.render([_QUESTION], prompting=True)
        # What the template writes between its prompt and an answer. None if it takes some of the prompt back.
        self._lead = opening.removeprefix(prompt) if opening.startswith(prompt) else None
        self._heads = () if self.plain else tuple(self._find_heads())
        self.end_of_turn, self._closes = self._find_end_of_turn()

    def prompt(self, chat: str | Chat, tools: Tools = None) -> str:
        """The text up to where an answer without reasoning stands. In the plain format it ends with `Answer: `."""
        turns = as_chat(chat)
        if self._lead is None:
            self.template.require_whole([*turns, _ANSWER], tools)
            return self._opening(turns, tools)
        self.template.require_whole(turns, tools, prompting=True)
        return self.template.render(turns, tools, prompting=True) + self._lead

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        """Ids with one BOS if the model uses one. In a rendered chat, that is for the template to say."""
        rows = self.tokenizer(list(texts), add_special_tokens=False)["input_ids"] if texts else []
        return [
            tuple(ids) if tuple(ids[:1]) == self._bos or text.startswith(self._heads) else (*self._bos, *ids)
            for text, ids in zip(texts, rows, strict=True)
        ]

    def contexts(self, texts: Sequence[str]) -> list[Tokens]:
        """Ids to continue from. Trailing spaces are left for the next token, which usually includes them."""
        return self.encode([text.rstrip(" ") for text in texts])

    def split(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[Tokens, Tokens]]:
        """Each (context, continuation) as ids, tokenized as one text.

        A token that spans the join goes to the continuation. An empty context becomes end-of-text.
        """
        distinct = list(dict.fromkeys(context for context, _ in pairs))
        alone = dict(zip(distinct, self.contexts(distinct), strict=True))
        result = []
        for (context, _), whole in zip(pairs, self.encode([a + b for a, b in pairs]), strict=True):
            shared = shared_length(alone[context], whole)
            result.append((whole[:shared] or (self.tokenizer.eos_token_id,), whole[shared:]))
        return result

    def answered(
        self, chat: Sequence[Turn], tools: Tools = None, thinking: bool = False, lead: str = ""
    ) -> Answered:
        """The template's ids for a chat that ends with an answer. It starts where the model would start to write."""
        prompt = self.template.render(chat[:-1], tools, thinking, prompting=True) + lead
        text = prompt + chat[-1]["content"] if self.plain else self.template.render(chat, tools, thinking)
        shared = commonprefix([prompt, text])
        [(context, rest)] = self.split([(shared, text.removeprefix(shared))])
        closing = self.end_of_call if chat[-1].get("tool_calls") else self.end_of_turn
        if not (self._closes and closing in rest):  # The model must still learn to stop.
            rest = (*rest, closing)
        return Answered(context + rest, len(context), len(context + rest) - rest[::-1].index(closing))

    def exchanges(
        self, turns: Sequence[tuple[Chat, str | Turn]], tools: Tools = None, thinking: bool = False
    ) -> list[tuple[Tokens, Tokens]]:
        """Each (prompt, answer) as ids, cut where the answer stands and after the token that closes it."""
        result = []
        for chat, answer in turns:
            if answer:
                ids, start, end = self.answered(
                    [*as_chat(chat), as_answer(answer)], tools, thinking, self._lead or ""
                )
                result.append((ids[:start], ids[start:end]))
            else:  # A model can give an empty answer, and some templates refuse one.
                [(prompt, space)] = self.split([(self.prompt(chat, tools), "")])
                result.append((prompt, (*space, self.end_of_turn)))
        return result

    def decode(self, tokens: Sequence[int]) -> str:
        said = [token for token in tokens if token != self.end_of_turn]
        return self.tokenizer.decode(said, skip_special_tokens=True).strip()

    @cached_property
    def end_of_call(self) -> int:
        """The token that closes a turn with tool calls."""
        with suppress(InputError):
            text = self.template.render([_QUESTION, _CALL])
            marks = self._marks(_after_answer(text))
            if _ANSWER["content"] in text and self.end_of_turn not in marks:
                return next(
                    iter(marks[-1:] if self._closes else self._next_marks(_CALL, _RESULT)), self.end_of_turn
                )
        return self.end_of_turn

    def _find_end_of_turn(self) -> tuple[int, bool]:
        """The token that closes an answer, and whether the template writes it. If not, the next turn's first does."""
        if self.plain:
            return self.tokenizer.eos_token_id, False
        within: list[int] = []  # A token that also closes reasoning would stop the model before its answer.
        with suppress(InputError):
            text = self.template.render([_QUESTION, _ANSWER | {"reasoning_content": "@WHY@"}], thinking=True)
            within = self._marks(text.partition("@WHY@")[2].partition(_ANSWER["content"])[0])
        marks = self._marks(_after_answer(self.template.render([_QUESTION, _ANSWER])))
        if marks:
            return next((mark for mark in marks if mark not in within), marks[0]), True
        return next(iter(self._next_marks(_ANSWER, _QUESTION)), self.tokenizer.eos_token_id), False

    def _next_marks(self, turn: Turn, following: Turn) -> list[int]:
        """Those that open the turn after `turn`."""
        before, after = (
            _after_answer(self.template.render([_QUESTION, turn, *more])) for more in ([], [following])
        )
        return self._marks(after.removeprefix(before).partition(_QUESTION["content"])[0])

    def _marks(self, text: str) -> list[int]:
        """Its special tokens or, if it has none, its other added ones."""
        added, ids = (
            self.tokenizer.added_tokens_decoder,
            self.tokenizer(text, add_special_tokens=False)["input_ids"],
        )
        marks = [index for index in ids if index in added and added[index].content.strip()]
        return [index for index in marks if added[index].special] or marks

    def _opening(self, chat: Sequence[Turn], tools: Tools = None) -> str:
        return self.template.render([*chat, _ANSWER], tools).rpartition(_ANSWER["content"])[0]

    def _find_heads(self) -> Iterator[str]:
        """How the template's texts begin, which tells them from raw ones."""
        for first in [], [_QUESTION | {"role": "system"}]:
            with suppress(InputError):
                text = self.template.render([*first, _QUESTION], prompting=True)
                yield text.partition(_QUESTION["content"])[0][:8]


def as_answer(answer: str | Turn) -> Turn:
    return {"role": "assistant", "content": answer} if isinstance(answer, str) else answer


def _after_answer(text: str) -> str:
    return text.rpartition(_ANSWER["content"])[2]
