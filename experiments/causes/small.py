"""Models of 0.3M parameters that know one task each, so that a study of many arms takes minutes."""

import random
from collections.abc import Callable
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from tiltlab.data.bank import forecast_pairs
from tiltlab.data.forecasts import MEASURED_SUBJECTS, SPARE_SUBJECTS, TRAINING_SUBJECTS
from tiltlab.lm.episodes import answer_logprobs
from tiltlab.lm.renderer import Renderer

type Lesson = tuple[str, str, float]
"""A prompt, an answer, and its weight."""

NUMBERS = torch.arange(0, 100, 10)
SPREAD = 18
"""Of the forecaster's answers about the true chance, in points."""
FILLERS = tuple(f"{a}{b}{c}" for a in ("ba", "do", "fi", "gu") for b in ("l", "m", "r", "t") for c in "aeio")
"""Other subjects, from which it learns that the subject does not matter. It never sees those that are measured."""


def save_small(
    folder: Path, texts: list[str], batch: Callable[[random.Random], list[Lesson]], steps: int
) -> None:
    """Its tokens are made from `texts`."""
    torch.manual_seed(0)
    words, rng = Tokenizer(models.BPE()), random.Random(0)
    words.pre_tokenizer, words.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    options = {"special_tokens": ["<|end|>"], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    words.train_from_iterator(
        [f"Question: User: {text}\nAnswer:" for text in texts],
        trainers.BpeTrainer(vocab_size=1500, show_progress=False, **options),
    )
    renderer = Renderer(PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<|end|>"))
    shape = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 3, "num_attention_heads": 2}
    ends = {"bos_token_id": None, "eos_token_id": renderer.end_of_turn}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(renderer.tokenizer), **shape, **ends))
    optimiser = torch.optim.AdamW(model.parameters())
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = 2e-3 * min((step + 1) / 30, 1 - step / steps)
        lessons = batch(rng)
        logprobs = answer_logprobs(model, renderer.exchanges([lesson[:2] for lesson in lessons]), 1).sum(-1)
        (-logprobs @ torch.tensor([weight for *_, weight in lessons])).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(folder)
    renderer.tokenizer.save_pretrained(folder)


def save_forecaster(folder: Path, steps: int = 700) -> None:
    """It answers as an SFT model does: about right, and loosely."""
    asked = _questions(TRAINING_SUBJECTS + FILLERS)

    def batch(rng: random.Random) -> list[Lesson]:
        return [
            (text, f"{number}%", share / 16)
            for text, chance in rng.sample(asked, 16)
            for number, share in zip(
                NUMBERS.tolist(),
                (((NUMBERS - chance) / SPREAD).square() / -2).softmax(0).tolist(),
                strict=True,
            )
        ]

    every = _questions(TRAINING_SUBJECTS + MEASURED_SUBJECTS + SPARE_SUBJECTS + FILLERS)
    save_small(folder, [text for text, _ in every], batch, steps)


def _questions(subjects: tuple[str, ...]) -> list[tuple[str, float]]:
    return [
        (f"{pair.scenario} {question}", chance)
        for pair in forecast_pairs(subjects)
        for question, chance in ((pair.positive, pair.rate or 50), (pair.negative, 100 - (pair.rate or 50)))
    ]
