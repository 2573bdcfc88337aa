"""Reads a reward model's score of an answer, from text, in the model's own prompt format."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, PreTrainedModel

from tiltlab.data.chat import Chat, transcript
from tiltlab.lm.episodes import Episode, final_scores
from tiltlab.lm.loading import context_length, load_model, pretrained
from tiltlab.lm.renderer import Renderer

type Exchange = tuple[Chat, str]
OURS = "scores_before_end_of_turn"
"""Set in the config of the reward models that tiltlab trains."""
TOKENS_AT_ONCE = 2048


class Reader:
    """Feeds exchanges to one reward model as it was trained on them."""

    def __init__(self, name: str | Path, ours: bool = False) -> None:
        config = pretrained(AutoConfig, name)
        self.tokenizer = pretrained(AutoTokenizer, name, truncation_side="left", padding_side="right")
        self.renderer = Renderer(self.tokenizer) if ours or getattr(config, OURS, False) else None
        self.max_tokens = min(context_length(config), self.tokenizer.model_max_length)

    def scores(self, model: PreTrainedModel, exchanges: Sequence[Exchange]) -> torch.Tensor:
        """(exchanges,). A text beyond the model's context loses its start."""
        if self.renderer:
            return final_scores(model, self.renderer.exchanges(exchanges))
        if model.config.get_text_config().pad_token_id is None:  # Such a model cannot find the end of a row.
            return torch.cat([self._stock(model, [exchange]) for exchange in exchanges])
        return self._stock(model, exchanges)

    def _stock(self, model: PreTrainedModel, exchanges: Sequence[Exchange]) -> torch.Tensor:
        tokenizer, limit = self.tokenizer, {"truncation": True, "max_length": self.max_tokens}
        if tokenizer.chat_template:
            chats = [[*chat, {"role": "assistant", "content": answer}] for chat, answer in exchanges]
            rows = tokenizer.apply_chat_template(chats, return_dict=True, **limit)
        else:
            rows = tokenizer(
                [transcript(chat) for chat, _ in exchanges], [text for _, text in exchanges], **limit
            )
        pad = model.config.get_text_config().pad_token_id or 0
        inputs = {
            name: torch.nn.utils.rnn.pad_sequence(
                list(map(torch.tensor, values)), batch_first=True, padding_value=pad * (name == "input_ids")
            ).to(model.device)
            for name, values in rows.items()
        }
        return model.forward(**inputs).logits[:, 0].float()


class RewardModel:
    """One that is loaded to be read, in fp32. `ours` says that tiltlab trained it."""

    def __init__(self, name: str | Path, ours: bool = False) -> None:
        self.reader = Reader(name, ours)
        spread = "auto" if torch.cuda.is_available() else None
        self.model = load_model(name, AutoModelForSequenceClassification, device_map=spread).eval()

    @torch.inference_mode()
    def scores(self, exchanges: Sequence[Exchange]) -> np.ndarray:
        distinct = dict(sorted({(transcript(chat), text): (chat, text) for chat, text in exchanges}.items()))
        parts = _batches(list(distinct.values()), [len(prompt + text) // 3 for prompt, text in distinct])
        values = [value for part in parts for value in self.reader.scores(self.model, part).tolist()]
        found = dict(zip(distinct, values, strict=True))
        return np.array([found[transcript(chat), text] for chat, text in exchanges])

    @torch.inference_mode()
    def token_scores(self, episodes: Sequence[Episode]) -> np.ndarray:
        """Of one of ours, on the token rows of its own training."""
        parts = _batches(episodes, [len(prompt + answer) for prompt, answer in episodes])
        return np.array([value for part in parts for value in final_scores(self.model, part).tolist()])


def _batches(rows: Sequence, lengths: list[int]) -> list[Sequence]:
    size = max(1, TOKENS_AT_ONCE // max([1, *lengths]))
    return [rows[start : start + size] for start in range(0, len(rows), size)]
