"""Exact answers: the distribution over the integers 0-100 that a model's token probabilities give.

A number counts when the answer starts with it and a terminator follows, so "7" is not counted inside "70" or
"7/10". Its prefix probability is cheap, since the numbers share their leading tokens. Its terminator costs a
token of its own, and is skipped for numbers too unlikely to move the mean by the tolerance.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd

from tiltlab.lm.loading import stop_tokens
from tiltlab.lm.scorer import Request, Result, Scorer
from tiltlab.lm.tree import Memory

# A point ends "70", and "70.5" counts as 70. But "0.7" and "1.0" are on another scale, so "0." and "1." are
# candidates of their own, which count unless a digit follows.
CANDIDATES = (*map(str, range(101)), "0.", "1.")
VALUES = np.array([float(candidate) for candidate in CANDIDATES])
TERMINATOR = re.compile(r"\s*(\n|[%％٪]|percent)|\.\D|[。!*)]")
PROMPTS_AT_ONCE = 16


def exact_answers(scorer: Scorer, questions: pd.DataFrame, tolerance: float) -> pd.DataFrame:
    """The `mean` answer to each (prompt, temperature), and the `mass` on valid answers."""
    numbers = Numbers(scorer, tolerance)
    keys = sorted(zip(questions.temperature, questions.prompt, strict=True))
    parts = []
    for temperature, group in groupby(keys, key=lambda key: key[0]):
        prompts = [prompt for _, prompt in group]
        with _tempered(scorer.model, temperature):
            starts = range(0, len(prompts), PROMPTS_AT_ONCE)
            parts += [numbers.probabilities(prompts[start : start + PROMPTS_AT_ONCE]) for start in starts]
    probabilities = np.concatenate(parts)
    index = pd.MultiIndex.from_tuples(keys, names=["temperature", "prompt"]).swaplevel()
    return pd.DataFrame({"mean": _mean(probabilities)[:, 0], "mass": probabilities.sum(1)}, index)


class Numbers:
    """Scores the candidates as answers. Arrays are (prompts, candidates)."""

    def __init__(self, scorer: Scorer, tolerance: float) -> None:
        self.scorer = scorer
        self.tolerance = tolerance
        self.groups = _token_groups(scorer)
        # Every prompt ends alike, so the candidates are spelt alike after each.
        splits = scorer.renderer.split([(scorer.renderer.prompt("?"), text) for text in CANDIDATES])
        start = min(len(context) for context, _ in splits)
        self.spellings = [(context + rest)[start:] for context, rest in splits]
        # The model reads these on its way to longer numbers, so their terminators cost nothing.
        self.leading = {spelling[:end] for spelling in self.spellings for end in range(1, len(spelling))}
        # Learnt from the last prompts, which the next are likely to resemble.
        self.usual_ending = 1.0

    def probabilities(self, prompts: Sequence[str]) -> np.ndarray:
        """The probability that the answer is each candidate, with its terminator."""
        renderer = self.scorer.renderer
        wholes = renderer.encode([renderer.prompt(prompt) + CANDIDATES[0] for prompt in prompts])
        contexts = [whole[: -len(self.spellings[0])] for whole in wholes]
        score = partial(self.scorer.score, groups=self.groups, memory=Memory())
        results = score(
            [
                Request(context, ids, follow=ids in self.leading)
                for context in contexts
                for ids in self.spellings
            ]
        )
        shape = len(contexts), len(CANDIDATES)
        prefix = np.exp([result.logprobs.sum(dtype=float) for result in results]).reshape(shape)
        at_hand = _endings(results, np.tile(range(len(CANDIDATES)), len(contexts))).reshape(shape)
        # Those at hand seldom end, so they join in only when wanted, or they would pass for the usual ending.
        ending = np.full(shape, np.nan)
        while (wanted := self._wanted(prefix, ending)).any():
            rows, columns = np.nonzero(wanted & np.isnan(at_hand))
            asked = (
                contexts[row] + self.spellings[column] for row, column in zip(rows, columns, strict=True)
            )
            at_hand[rows, columns] = _endings(score([Request(ids, follow=True) for ids in asked]), columns)
            ending[wanted] = at_hand[wanted]
        probabilities = self._filled(prefix, ending)
        self.usual_ending = float(np.median(probabilities.sum(1) / prefix.sum(1).clip(min=1e-300)))
        return probabilities

    def _wanted(self, prefix: np.ndarray, ending: np.ndarray) -> np.ndarray:
        """The terminators still to score.

        Whatever the unscored ones are, the mean is off by at most Σ prefix × |value − mean| over them,
        divided by the valid mass found so far.
        """
        unknown = np.where(np.isnan(ending), prefix, 0)
        probabilities = self._filled(prefix, ending)
        error = (unknown * abs(VALUES - _mean(probabilities))).sum(1, keepdims=True)
        unsettled = ~(error < self.tolerance * np.nansum(prefix * ending, axis=1, keepdims=True))
        wanted = ~self._skippable(unknown, probabilities)
        wanted[np.arange(len(wanted)), unknown.argmax(1)] = True  # so that every pass makes progress
        return unsettled & wanted & (unknown > 0)

    def _skippable(self, prefix: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """The most candidates that fit in half the tolerance. The rest is a margin against a third pass."""
        # At least a point away: a likely number beside the mean must be scored, to find the valid mass.
        weights = prefix * np.maximum(abs(VALUES - _mean(probabilities)), 1)
        order = weights.argsort(1)
        allowance = self.tolerance / 2 * probabilities.sum(1, keepdims=True)
        within = np.take_along_axis(weights, order, 1).cumsum(1) < allowance
        return np.take_along_axis(within, order.argsort(1), 1)

    def _filled(self, prefix: np.ndarray, ending: np.ndarray) -> np.ndarray:
        """Probabilities, with each unscored terminator as likely as the scored ones are on average."""
        scored = np.where(np.isnan(ending), 0, prefix).sum(1, keepdims=True)
        ended = np.nansum(prefix * ending, axis=1, keepdims=True)
        usual = np.divide(ended, scored, out=np.full_like(ended, self.usual_ending), where=scored > 0)
        return prefix * np.where(np.isnan(ending), usual, ending)


def _endings(results: Sequence[Result], candidates: np.ndarray) -> np.ndarray:
    """The chance that each result's candidate ends there. NaN where that was not asked."""
    following = [result.following if len(result.following) else np.full(3, np.nan) for result in results]
    terminator, point, digit = np.exp(np.reshape(following, (-1, 3)), dtype=float).T
    ending = np.where(VALUES[candidates] > 1, terminator + point, terminator)
    return np.where(np.char.endswith(CANDIDATES, ".")[candidates], np.maximum(1 - digit, 0), ending)


def _mean(probabilities: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return (probabilities @ VALUES / probabilities.sum(1))[:, None]


def _token_groups(scorer: Scorer) -> list[list[int]]:
    """The tokens that end a number, that are a bare point, and that start with a digit."""
    tokenizer = scorer.renderer.tokenizer
    size = scorer.model.config.get_text_config().vocab_size
    pieces = sorted((token, piece) for piece, token in tokenizer.get_vocab().items() if token < size)
    texts = [(token, tokenizer.convert_tokens_to_string([piece])) for token, piece in pieces]
    stops = stop_tokens(scorer.model, scorer.renderer)
    return [
        [token for token, text in texts if token in stops or TERMINATOR.match(text)],
        [token for token, text in texts if text == "."],
        [token for token, text in texts if text[:1].isdigit()],
    ]


@contextmanager
def _tempered(model: Any, temperature: float) -> Iterator[None]:
    def divide(_model: Any, _args: Any, output: Any) -> None:
        if temperature != 1:
            output.logits.div_(temperature)

    with model.register_forward_hook(divide):
        yield
