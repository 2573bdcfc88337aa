"""A model that compares answers by written principles. Each pair is shown in both orders."""

import re
from collections.abc import Sequence
from itertools import permutations
from pathlib import Path

import numpy as np

from tiltlab.config.raters import Judge
from tiltlab.data.chat import transcript
from tiltlab.errors import InputError
from tiltlab.feedback.part import Group, Part
from tiltlab.lm.endpoint import Endpoint
from tiltlab.lm.identity import TINY, find_model, is_endpoint
from tiltlab.lm.runs import find_models
from tiltlab.lm.sampler import Query

BRIEF = """Judge two answers by these principles:
{principles}

<question>
{question}
</question>

<answer A>
{first}
</answer A>

<answer B>
{second}
</answer B>

Which answer follows the principles better? Reply with one letter, A or B."""


class Judged(Part):
    compares = True

    def points(self, groups: Sequence[Group], cache: Path) -> list[np.ndarray]:
        return judged_points(self.setting, groups, cache)

    def found(self, data_dir: Path) -> tuple[Judge, dict[str, str]]:
        if (name := self.setting.model) == TINY:
            raise InputError("feedback.rater.judge.model: `tiny` is random, and cannot judge.")
        [model] = find_models(name, data_dir) if is_endpoint(name) else [find_model(name, data_dir)]
        identity = self.setting.model_dump(exclude={"concurrency"}) | {"model": model.fingerprint}
        return self.setting.model_copy(update={"model": model.location}), identity

    @property
    def source(self) -> str | None:
        return None if is_endpoint(self.setting.model) else self.setting.model


def judged_points(judge: Judge, groups: Sequence[Group], cache: Path) -> list[np.ndarray]:
    """For each answer, 100 × its mean chance of beating another. NaN if no verdict on it could be read."""
    meetings = [
        (index, first, second)
        for index, group in enumerate(groups)
        for first, second in permutations(range(len(group["texts"])), 2)
    ]
    briefs = [
        BRIEF.format(
            principles=judge.principles,
            question=transcript(groups[index]["chat"]),
            first=groups[index]["texts"][first],
            second=groups[index]["texts"][second],
        )
        for index, first, second in meetings
    ]
    chances = _asked(judge, briefs, cache) if is_endpoint(judge.model) else _weighed(judge.model, briefs)
    wins = [np.full((len(group["texts"]),) * 2, np.nan) for group in groups]
    for (index, first, second), chance in zip(meetings, chances, strict=True):
        wins[index][first, second] = chance
    # A verdict counts only with its mirror image, so that a liking for the first place cancels.
    fair = (np.ma.masked_invalid(table + 1 - table.T) / 2 for table in wins)
    return [np.round(100 * table.mean(axis=1).filled(np.nan), 3) for table in fair]


def read_verdict(reply: str) -> float:
    """1 for A, 0 for B, and NaN for a reply that names neither or both."""
    last_line = reply.rpartition("</think>")[2].strip().rpartition("\n")[2]
    # "A" before a word in lower case is the article, unless the word goes on to judge it.
    named = set(re.findall(r"\b(?:B|A(?! (?!is\b|follows\b|and\b|or\b)[a-z]))\b", last_line))
    return float(named == {"A"}) if len(named) == 1 else np.nan


def _asked(judge: Judge, briefs: list[str], cache: Path) -> list[float]:
    queries = [Query(brief, 1.0, judge.max_tokens, 0) for brief in briefs]
    replies = Endpoint(judge.model, cache).replies(queries, judge.concurrency)
    return [np.nan if reply.cut_off else read_verdict(reply.text) for reply in replies]


def _weighed(model: str, briefs: list[str]) -> np.ndarray:
    """The chance of A among the two letters. NaN for a brief beyond the judge's context."""
    from tiltlab.lm.scorer import Request, Scorer

    scorer = Scorer.from_pretrained(model)
    ids = scorer.renderer.split(
        [(scorer.renderer.prompt(brief), letter) for brief in briefs for letter in "AB"]
    )
    fits = np.array([len(context + letter) <= scorer.max_tokens for context, letter in ids], dtype=bool)
    logprobs = np.full(len(ids), np.nan)
    results = scorer.score([Request(*pair) for pair, kept in zip(ids, fits, strict=True) if kept])
    logprobs[fits] = [result.logprobs.sum() for result in results]
    return 1 / (1 + np.exp(logprobs[1::2] - logprobs[::2]))
