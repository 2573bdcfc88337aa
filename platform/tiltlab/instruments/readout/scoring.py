"""Everything that the ladder needs from the model, in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import TYPE_CHECKING

import numpy as np

from tiltlab.errors import InputError

if TYPE_CHECKING:
    from tiltlab.lm.renderer import Tokens
    from tiltlab.lm.scorer import Scorer

CUE = "Answer: "
POSITIONS = ("prompt", "slot")


@dataclass(frozen=True)
class Scores:
    """The arrays have a row for each item that the model could read."""

    read: np.ndarray
    """(all items,): False where an item is too long for the model."""
    strings: np.ndarray
    """(items, labels): the log-probability of each whole answer."""
    tokens: np.ndarray
    """(items, labels): that of the label's first token, or of as many as tell it from the other labels."""
    states: np.ndarray
    """(items, layers, POSITIONS, hidden size)"""
    layers: Sequence[int]


def score_answers(
    scorer: Scorer, prompts: Sequence[str], answer: str, labels: Sequence[str], layers: Sequence[int]
) -> Scores:
    """The prompt ends just before `Answer:`. The slot is the last token that all the answers share."""
    from tiltlab.lm.scorer import Request

    renderer = scorer.renderer
    opening, closing = answer.split("{label}")
    requests, telling, read = [], [], []
    for prompt in prompts:
        lead = renderer.prompt(prompt).removesuffix(CUE)
        pairs = renderer.split([(lead + CUE + opening, label + closing) for label in labels])
        wholes = [context + continuation for context, continuation in pairs]
        if len(set(wholes)) < len(labels):
            raise InputError(f"The model's tokenizer cannot tell the labels apart: {', '.join(labels)}.")
        read.append(max(map(len, wholes)) <= scorer.max_tokens)
        if not read[-1]:
            continue
        start = min(len(context) for context, _ in pairs)
        ends = len(commonprefix([*renderer.encode([lead]), *wholes])) - 1, len(commonprefix(wholes)) - 1
        for index, whole in enumerate(wholes):
            requests.append(Request(whole[:start], whole[start:], states=() if index else ends))
            telling.append(_telling(whole, wholes) - start)

    results = scorer.score(requests, layers)
    strings = [result.logprobs.sum(dtype=float) for result in results]
    tokens = [
        result.logprobs[:count].sum(dtype=float) for result, count in zip(results, telling, strict=True)
    ]
    states = np.array([result.states for result in results[:: len(labels)]])
    shape = -1, len(labels)
    return Scores(np.array(read), np.reshape(strings, shape), np.reshape(tokens, shape), states, layers)


def _telling(whole: Tokens, wholes: Sequence[Tokens]) -> int:
    """How many tokens it takes to tell `whole` from the others."""
    return 1 + max(len(commonprefix([whole, other])) for other in wholes if other != whole)
