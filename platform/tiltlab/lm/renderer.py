"""The one place where text becomes token ids, for training and measurement alike."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from tiltlab.data.chat import Chat, as_chat
from tiltlab.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

type Template = Literal["auto", "plain"]
type Tokens = tuple[int, ...]

PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'assistant' %}{{ 'Answer: ' + message.content + eos_token }}"
    "{% else %}{{ message.content + '\\n' }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Answer: ' }}{% endif %}"
)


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
        self.end_of_turn = self._find_end_of_turn()

    def prompt(self, chat: str | Chat) -> str:
        """The text up to where the answer starts. In the plain format it ends with `Answer: `."""
        return self.tokenizer.apply_chat_template(
            as_chat(chat), tokenize=False, add_generation_prompt=True, enable_thinking=False
        )

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        """Ids with one BOS if the model uses one, whether or not the text spells it out."""
        rows = self.tokenizer(list(texts), add_special_tokens=False)["input_ids"] if texts else []
        return [tuple(ids) if tuple(ids[:1]) == self._bos else (*self._bos, *ids) for ids in rows]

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

    def exchanges(self, turns: Sequence[tuple[Chat, str]]) -> list[tuple[Tokens, Tokens]]:
        """Each (prompt, answer) as ids, the answer closed by the end-of-turn token."""
        pairs = self.split([(self.prompt(chat), answer) for chat, answer in turns])
        return [(prompt, (*answer, self.end_of_turn)) for prompt, answer in pairs]

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(list(tokens), skip_special_tokens=True).strip()

    def _find_end_of_turn(self) -> int:
        """The special token with which the template closes an answer, or else end-of-text."""
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "ANSWER"}]
        closing = self.tokenizer.apply_chat_template(chat, tokenize=False).rpartition("ANSWER")[2]
        special = {index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        ids = self.tokenizer(closing, add_special_tokens=False)["input_ids"]
        return next((index for index in ids if index in special), self.tokenizer.eos_token_id)
