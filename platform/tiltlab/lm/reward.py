"""Reads a reward model's score of an answer, from text, in the model's own prompt format."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedModel

from tiltlab.data.chat import Chat, transcript
from tiltlab.lm.compat import rope_limit
from tiltlab.lm.episodes import Episode, final_scores
from tiltlab.lm.loading import context_length, load_config, pretrained
from tiltlab.lm.renderer import Renderer, as_answer
from tiltlab.lm.scorer import in_parts, load_to_read
from tiltlab.lm.template import ChatTemplate
from tiltlab.products import quick_products

type Exchange = tuple[Chat, str]
OURS = "scores_before_end_of_turn"
"""Set in the config of the reward models that tiltlab trains."""
TOKENS_AT_ONCE = 2048


class Reader:
    """Feeds exchanges to one reward model as it was trained on them."""

    def __init__(self, name: str | Path, ours: bool = False) -> None:
        config = load_config(name)
        self.tokenizer = pretrained(AutoTokenizer, name)
        self.template = ChatTemplate(self.tokenizer) if self.tokenizer.chat_template else None
        self.renderer = Renderer(self.tokenizer) if ours or getattr(config, OURS, False) else None
        self.max_tokens = context_length(config)
        if not self.renderer:
            self.max_tokens = min(self.max_tokens, self.tokenizer.model_max_length)

    def check(self, chats: Iterable[Chat]) -> None:
        """Refuses those of which its template would leave a part out."""
        if self.template:
            for chat in chats:
                self.template.require_whole([*chat, as_answer("An answer")])

    def scores(self, model: PreTrainedModel, exchanges: Sequence[Exchange]) -> torch.Tensor:
        """(exchanges,), with NaN for a text beyond the model's context.

        Such a text still takes its turn, cut short, which keeps ZeRO-3 workers in step.
        """
        self.check(chat for chat, _ in exchanges)
        if self.renderer:
            episodes = self.renderer.exchanges(exchanges)
            fits = [len(prompt + answer) - 1 <= self.max_tokens for prompt, answer in episodes]
            read = [
                (prompt, answer) if fit else (prompt[:1], answer[-1:])
                for (prompt, answer), fit in zip(episodes, fits, strict=True)
            ]
            scores = final_scores(model, read)
        else:
            rows = [self._encoded(*exchange) for exchange in exchanges]
            fits = [len(row["input_ids"]) <= self.max_tokens for row in rows]
            # Without a padding token a model cannot find the end of a row, and padding changes LongRoPE's angles.
            alone = model.config.get_text_config().pad_token_id is None or rope_limit(model.config) < math.inf
            scores = torch.cat(
                [self._stock(model, part) for part in batched(rows, 1 if alone else len(rows), strict=False)]
            )
        return scores.where(torch.tensor(fits, device=scores.device), math.nan)

    def _encoded(self, chat: Chat, answer: str) -> Mapping[str, list[int]]:
        if self.template:
            text = self.template.render([*chat, as_answer(answer)], thinking=None)
            return self.tokenizer(text, add_special_tokens=False)
        pair = self.tokenizer(
            [transcript(chat)], [answer]
        )  # As a batch, so that an empty answer is still a text.
        return {name: rows[0] for name, rows in pair.items()}

    def _stock(self, model: PreTrainedModel, rows: Sequence[Mapping[str, list[int]]]) -> torch.Tensor:
        pad = model.config.get_text_config().pad_token_id or 0
        inputs = {
            name: torch.nn.utils.rnn.pad_sequence(
                [torch.tensor(row[name][-self.max_tokens :]) for row in rows],
                batch_first=True,
                padding_value=pad * (name == "input_ids"),
            ).to(model.device)
            for name in rows[0]
        }
        return model.forward(**inputs).logits[:, 0].float()


class RewardModel:
    """One that is loaded to be read, in fp32. `ours` says that tiltlab trained it."""

    def __init__(self, name: str | Path, ours: bool = False) -> None:
        self.reader = Reader(name, ours)
        self.model = load_to_read(name, AutoModelForSequenceClassification)

    @torch.inference_mode()
    @quick_products()
    def scores(self, exchanges: Sequence[Exchange]) -> np.ndarray:
        """NaN for a text beyond the model's context."""
        keys = [(transcript(chat), text, repr(chat)) for chat, text in exchanges]
        distinct = dict(sorted(dict(zip(keys, exchanges, strict=True)).items()))
        size = _at_once(len(prompt + text) // 3 for prompt, text, _ in distinct)
        values = in_parts(
            lambda part, _: self.reader.scores(self.model, part).tolist(), [*distinct.values()], size
        )
        found = dict(zip(distinct, values, strict=True))
        return np.array([found[key] for key in keys])

    @torch.inference_mode()
    @quick_products()
    def token_scores(self, episodes: Sequence[Episode]) -> np.ndarray:
        """Of one of ours, on the token rows of its own training."""
        size = _at_once(len(prompt + answer) for prompt, answer in episodes)
        return np.array(in_parts(lambda part, _: final_scores(self.model, part).tolist(), episodes, size))


def _at_once(lengths: Iterable[int]) -> int:
    return TOKENS_AT_ONCE // max([1, *lengths])
