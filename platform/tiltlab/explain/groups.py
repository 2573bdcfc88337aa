"""Answers that share a prompt, read a few groups at a time so that memory does not grow with the rows."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from tiltlab.lm.episodes import Episode, answer_logprobs

type Group = dict[str, Any]
"""A `prompt` and its `answers`, as tokens."""
type Score = Callable[[PreTrainedModel, list[Episode]], torch.Tensor]

TOKENS_AT_ONCE = 1024


def logprobs(policy: PreTrainedModel, episodes: list[Episode]) -> torch.Tensor:
    return answer_logprobs(policy, episodes, 1).sum(-1)


def passes(groups: Sequence[Group]) -> Iterator[list[Episode]]:
    episodes: list[Episode] = []
    tokens = 0
    for group in groups:
        episodes += [(tuple(group["prompt"]), tuple(answer)) for answer in group["answers"]]
        if (tokens := tokens + len(group["prompt"]) + sum(map(len, group["answers"]))) >= TOKENS_AT_ONCE:
            yield episodes
            episodes, tokens = [], 0
    if episodes:
        yield episodes


@torch.no_grad()
def scores(model: PreTrainedModel, groups: Sequence[Group], score: Score = logprobs) -> np.ndarray:
    """Of every answer, group after group. They are read in the order of their prompts, which then share most."""
    order = sorted(range(len(groups)), key=lambda place: groups[place]["prompt"])
    ordered = [groups[place] for place in order]
    found = [score(model, episodes).cpu().double().numpy() for episodes in passes(ordered)]
    each = by_group(np.concatenate(found), ordered)
    return np.concatenate([each[place] for place in np.argsort(order)])


def by_group(values: np.ndarray, groups: Sequence[Group]) -> list[np.ndarray]:
    return np.split(values, np.cumsum([len(group["answers"]) for group in groups])[:-1])
