"""Every rater behind one interface: groups of answers in, points out.

A *group* is a prompt's row, with its `texts` to rate and, for raters that read it, its `chat`.
"""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tiltlab.config.raters import Rater
from tiltlab.data.training import Records, Unusable, keep_usable, ordered_pairs
from tiltlab.feedback.function import function_points
from tiltlab.feedback.judge import judged_points
from tiltlab.feedback.rules import rule_points
from tiltlab.feedback.sheets import Ranks, ranked_points

type Group = dict[str, Any]


def points(
    rater: Rater, groups: Sequence[Group], cache: Path = Path(), ranks: Ranks | None = None
) -> list[np.ndarray]:
    """Before noise; NaN for an unrated answer. `cache` keeps an endpoint's replies, and `ranks` are people's."""
    return [np.sum(parts, axis=0) for parts in zip(*_parts(rater, groups, cache, ranks), strict=True)]


def distinct(sampled: Group) -> Group:
    """Answers with the same text count once."""
    answers = dict(zip(sampled["texts"], sampled["answers"], strict=True))
    return sampled | {"texts": list(answers), "answers": list(answers.values())}


def rank(
    rater: Rater, sampled: Sequence[Group], seed: int, cache: Path, ranks: Ranks | None = None
) -> Records:
    """A preference row for each prompt's sampled answers."""
    rng, groups = random.Random(seed), list(map(distinct, sampled))

    def preference(rated: tuple[Group, np.ndarray]) -> Group:
        group, scores = rated
        pairs = ordered_pairs([score + rng.gauss(0, rater.noise) for score in scores])
        if not (pairs := [pair for pair in pairs if np.isfinite(scores[list(pair)]).all()]):
            unrated = len(scores) > 1 and not np.isfinite(scores).all()
            raise Unusable("that were not rated" if unrated else "whose answers all tie")
        return {"prompt": group["prompt"], "answers": group["answers"], "pairs": pairs}

    rated = zip(groups, points(rater, groups, cache, ranks), strict=True)
    return keep_usable(list(rated), preference, "feedback.rater")


def split_by_prompt(rows: list[Group], share: float, seed: int) -> tuple[list[Group], list[Group]]:
    """Training rows and held-out rows, with no prompt in both."""
    prompts = sorted({tuple(row["prompt"]) for row in rows})
    held = set(random.Random(seed).sample(prompts, int(share * len(prompts))))
    return (
        [row for row in rows if tuple(row["prompt"]) not in held],
        [row for row in rows if tuple(row["prompt"]) in held],
    )


def _parts(
    rater: Rater, groups: Sequence[Group], cache: Path, ranks: Ranks | None
) -> Iterator[list[np.ndarray]]:
    yield [np.array([rule_points(rater, group, text) for text in group["texts"]]) for group in groups]
    if rater.model:
        from tiltlab.lm.reward import RewardModel

        scores = RewardModel(rater.model).scores(
            [(group["chat"], text) for group in groups for text in group["texts"]]
        )
        yield np.split(scores, np.cumsum([len(group["texts"]) for group in groups])[:-1])
    if rater.function:
        yield function_points(rater.function, groups)
    if rater.judge:
        yield judged_points(rater.judge, groups, cache)
    if ranks is not None:
        yield ranked_points(ranks, groups)
