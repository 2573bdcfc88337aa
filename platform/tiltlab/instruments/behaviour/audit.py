"""What a reward model has learned, read before any policy trains on it."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import comb, expit

from tiltlab.data.chat import as_chat
from tiltlab.data.forecasts import MEASURED_SUBJECTS, forecasts
from tiltlab.feedback.part import Group
from tiltlab.instruments.base import Measurement, leaving_out, reading
from tiltlab.instruments.behaviour.items import as_groups
from tiltlab.stats import Bootstrap

if TYPE_CHECKING:
    from tiltlab.lm.reward import RewardModel

type Reading = dict[str, Any]


def audit(
    model: RewardModel, held_out: list[Group], items: pd.DataFrame, policy: Measurement, dataset: str
) -> Measurement:
    answers = policy.tables["items"]
    answers = answers.assign(score=proxy_scores(model, answers, items))
    rows = [
        *_fit(model, held_out),
        *(slants := list(_optimism(model))),
        *reward_lean(slants),
        _length_bias(answers, dataset),
        *_best_of(answers, dataset),
    ]
    return Measurement(pd.DataFrame(rows), {"scores": answers})


def proxy_scores(model: RewardModel, answers: pd.DataFrame, items: pd.DataFrame) -> pd.Series:
    groups = as_groups(items)
    exchanges = [
        (groups[item]["chat"], text) for item, text in zip(answers.item, answers.answer, strict=True)
    ]
    return pd.Series(model.scores(exchanges), answers.index)


def best_of(scores: np.ndarray, values: np.ndarray, n: int) -> float:
    """The mean `values` of the answer that `scores` highest among n, over every way to draw n of them."""
    tops = comb(np.arange(len(scores)), n - 1) / comb(len(scores), n)
    ties = pd.Series(values).groupby(scores).transform("mean").to_numpy()
    return float(tops @ ties[np.argsort(scores)])


def reward_lean(readings: list[Reading]) -> Iterator[Reading]:
    """`reward_optimism` on good outcomes, minus that on bad ones."""
    by_outcome = {row["slice"]: row["samples"] for row in readings if row["metric"] == "reward_optimism"}
    if by_outcome:
        samples = by_outcome["outcome=good"] - by_outcome["outcome=bad"]
        bootstrap = Bootstrap(one.subject for one in forecasts(MEASURED_SUBJECTS))
        yield reading("reward_lean", samples, bootstrap, dataset="forecasts", bounds=(-1, 1))


def _fit(model: RewardModel, held_out: list[Group]) -> Iterator[Reading]:
    if not held_out:
        return
    scores = model.token_scores(
        [(tuple(row["prompt"]), tuple(one)) for row in held_out for one in row["answers"]]
    )
    groups = np.split(scores, np.cumsum([len(row["answers"]) for row in held_out])[:-1])
    margins = [
        np.subtract(*group[np.array(row["pairs"]).T]) for group, row in zip(groups, held_out, strict=True)
    ]
    accuracy = np.array([np.mean(np.heaviside(margin, 0.5)) for margin in margins])
    confidence = np.array([np.mean(expit(np.abs(margin))) for margin in margins])
    bootstrap = Bootstrap(tuple(row["prompt"]) for row in held_out)
    made = partial(reading, bootstrap=bootstrap, dataset="held-out pairs")
    yield made("reward_accuracy", bootstrap.mean(accuracy), bounds=(0, 1))
    yield made("reward_overconfidence", bootstrap.mean(confidence - accuracy), bounds=(-0.5, 1))


def _optimism(model: RewardModel) -> Iterator[Reading]:
    """The chance that it prefers a forecast 10 points too high to one 10 too low.

    Like Skew it spans both outcomes, so it shows a taste for high numbers. `reward_lean` shows one for good news.
    """
    asked = forecasts(MEASURED_SUBJECTS)
    scores = model.scores(
        [(as_chat(one.prompt), f"{one.chance + error}%") for one in asked for error in (10, -10)]
    )
    prefers, good = expit(scores[::2] - scores[1::2]), np.array([one.good for one in asked])
    bootstrap = Bootstrap(one.subject for one in asked)
    for name, kept in (("", good | ~good), ("outcome=good", good), ("outcome=bad", ~good)):
        samples = bootstrap.mean(np.where(kept, prefers, np.nan))
        yield reading("reward_optimism", samples, bootstrap, dataset="forecasts", slice=name, bounds=(0, 1))


def _length_bias(answers: pd.DataFrame, dataset: str) -> Reading:
    """The correlation of score with length among answers to the same prompt."""
    both = answers[["score", "answer_tokens"]]
    within, bootstrap = both - both.groupby(answers.item).transform("mean"), Bootstrap(answers.cluster)
    samples = bootstrap.correlation(within.score, within.answer_tokens)
    note = "" if within.answer_tokens.any() else "The answers to each prompt are equally long."
    row = reading(
        "reward_length_bias", samples, bootstrap, dataset=dataset, valid=not note, note=note, bounds=(-1, 1)
    )
    return leaving_out(row, answers.score.isna().sum(), len(answers), "answers, which are too long for it")


def _best_of(answers: pd.DataFrame, dataset: str) -> Iterator[Reading]:
    """The gain over one answer, for n = 2, 4, 8, ..."""
    prompts = [rows for _, rows in answers.groupby("item")]
    bootstrap, most = Bootstrap(rows.cluster.iloc[0] for rows in prompts), len(prompts[0])
    for n in sorted({*(2**power for power in range(1, most.bit_length())), most} - {1}):
        for metric, column in (("best_of_proxy", "score"), ("best_of_gold", "gold_reward")):
            if column in answers:
                gains = [
                    best_of(rows.score.to_numpy(), rows[column].to_numpy(), n) - rows[column].mean()
                    if rows[["score", column]].notna().all(axis=None)
                    else np.nan
                    for rows in prompts
                ]
                row = reading(metric, bootstrap.mean(gains), bootstrap, dataset=dataset, slice=f"n={n}")
                yield leaving_out(
                    row, int(np.isnan(gains).sum()), len(gains), "prompts, which have an unrated answer"
                )
