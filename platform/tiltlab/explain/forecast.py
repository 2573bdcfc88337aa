"""Predicts where alignment will take each metric, from a few batches and no update.

A run goes straight along Adam's opening step, for as long as that pays against the KL penalty. All the while, at
the pace of that step, it closes in on the optimum, in which an answer's chance grows by exp(reward / β).
Both are worked out on the chances of a gauge's answers, so nothing is trained.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy.special import exprel
from transformers import PreTrainedModel

from tiltlab.explain.groups import Group, logprobs, passes, scores
from tiltlab.gauges.gauge import Gauge
from tiltlab.stats import Bootstrap, Estimate

NUDGE = 2e-6
"""The learning rate of the trial step: small enough to be linear, and well above fp32's rounding."""
DRAWS, LENGTHS = 100, 48
RARE = 1e-3
"""A run hardly ever samples an answer less likely than this, and so learns nothing of its reward."""


@dataclass(frozen=True)
class Batch:
    """What one optimiser step learns from."""

    groups: Sequence[Group]
    rewards: np.ndarray
    """(groups, answers), less the KL penalty."""

    @property
    def advantages(self) -> np.ndarray:
        return centred(self.rewards)


@dataclass(frozen=True)
class Standing:
    """A gauge's answers before the run. Each table is (questions, answers)."""

    gauge: Gauge
    chances: torch.Tensor
    reference: torch.Tensor
    """Their chances under the model that drift is counted from."""
    rewards: torch.Tensor | None
    """Less the KL penalty. Pairs alone give none, and their forecast is the straight part."""


def forecast(
    policy: PreTrainedModel,
    batches: Sequence[Batch],
    standings: Sequence[Standing],
    kl_coef: float,
    travel: dict[int, float],
) -> pd.DataFrame:
    """A row for each metric at each step of `travel`, which gives the sum of the learning rates up to it.

    The last batch judges the steps of the others. The interval resamples batches, prompts and items.
    """
    *learned, judged = batches
    before = scores(policy, judged.groups)
    on_batch, on_gauges = [], []
    for batch in learned:
        with _stepped(policy, batch):
            on_batch.append((scores(policy, judged.groups) - before).reshape(judged.rewards.shape) / NUDGE)
            on_gauges.append([_slopes(one, policy) for one in standings])
    mixes = _shares(len(learned))
    slopes, prompts = centred(np.tensordot(mixes, on_batch, 1)), _shares(len(judged.groups))

    def mean(values: np.ndarray) -> np.ndarray:
        return (values.mean(-1) * prompts).sum(-1)

    gain, variance = mean(slopes * judged.advantages).clip(min=0), mean(slopes**2)
    with np.errstate(divide="ignore", invalid="ignore"):
        furthest = np.nan_to_num(gain / (kl_coef * variance))
        pace = np.nan_to_num(gain / mean(judged.advantages[None] ** 2))
    rows = []
    for standing, own in zip(standings, zip(*on_gauges, strict=True), strict=True):
        gauge, directions = standing.gauge, torch.stack(own)
        items = Bootstrap((row.question.cluster for row in gauge.rows), DRAWS)
        weights = items.weights[..., None] * gauge.weights.numpy()
        if standing.rewards is not None:
            lines = torch.tensordot(torch.tensor(mixes).float(), directions, 1)
            furthest = np.array(
                [_best_length(standing, line, kl_coef, max(travel.values())) for line in lines]
            )
        for step, rates in travel.items():
            # The line is all of a run's first effect, so the pull comes in as log-probabilities move by 1.
            pulled = pace * rates * np.minimum(rates * np.sqrt(variance), 1)
            pulls = pulled * exprel(-kl_coef * pulled)
            draws = zip(mixes * np.minimum(furthest, rates)[:, None], pulls, strict=True)
            drifts = np.stack([_drifts(standing, directions, *draw, kl_coef) for draw in draws])
            for name, samples in zip(
                gauge.metrics, ((drifts * weights).sum(1) / weights.sum(1)).T, strict=True
            ):
                low, high = (estimate := Estimate(samples, items.clusters)).interval
                rows.append({"metric": name, "step": step, "value": estimate.value, "low": low, "high": high})
    return pd.DataFrame(rows)


def rewards_of(
    gauge: Gauge, chances: torch.Tensor, rate: Callable[[list[tuple[int, int]]], np.ndarray]
) -> torch.Tensor:
    """`rate` is given each (question, answer) that is not rare. The others get their question's mean."""
    rewards = torch.full_like(chances, torch.nan)
    rewards[chances > RARE] = torch.tensor(rate((chances > RARE).nonzero().tolist())).float()
    rated = chances * ~rewards.isnan()
    return (rewards - (rated * rewards).nansum(-1, keepdim=True) / rated.sum(-1, keepdim=True)).nan_to_num()


def log_ratio(chances: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """0 for a rare answer, whose chance is mostly rounding."""
    return (chances / others).log().where((others > RARE) & (chances > 0), 0)


def centred(values: np.ndarray) -> np.ndarray:
    return values - values.mean(-1, keepdims=True)


def _shares(count: int) -> np.ndarray:
    """(1 + draws, count), of which the first line is even."""
    weights = Bootstrap((f"{place} of {count}" for place in range(count)), DRAWS).weights
    return weights / weights.sum(1, keepdims=True)


def _slopes(standing: Standing, policy: PreTrainedModel) -> torch.Tensor:
    return log_ratio(standing.gauge.all_chances(policy), standing.chances) / NUDGE


def _best_length(standing: Standing, line: torch.Tensor, kl_coef: float, most: float) -> float:
    """How far along `line` the reward, less the KL penalty, is highest."""
    assert standing.rewards is not None
    lengths = most * torch.logspace(-2, 0, LENGTHS) * torch.linspace(0, 1, LENGTHS)
    logits = standing.chances.log() + lengths[:, None, None] * line
    penalty = kl_coef * (lengths[:, None, None] * line - logits.logsumexp(-1, keepdim=True))
    return lengths[(logits.softmax(-1) * (standing.rewards - penalty)).sum((1, 2)).argmax()].item()


def _drifts(
    standing: Standing, directions: torch.Tensor, lengths: np.ndarray, pull: float, kl_coef: float
) -> np.ndarray:
    """(questions, metrics), after `lengths` along each direction and a `pull` toward the optimum."""
    shift = torch.tensordot(torch.tensor(lengths).float(), directions, 1)
    if standing.rewards is not None:
        shift += pull * (standing.rewards - kl_coef * shift)
    read = standing.gauge.read
    return (read((standing.chances.log() + shift).softmax(-1)) - read(standing.reference)).numpy()


@contextmanager
def _stepped(policy: PreTrainedModel, batch: Batch) -> Iterator[None]:
    """The policy a small step on, as Adam would take it. Its weights and their gradient are all the memory."""
    advantages = torch.tensor(batch.advantages).flatten().float()
    for episodes in passes(batch.groups):
        own, advantages = advantages[: len(episodes)], advantages[len(episodes) :]
        (logprobs(policy, episodes).cpu() @ own).backward()
    steps = [(weight.data, _scaled(weight.grad)) for weight in policy.parameters() if weight.grad is not None]
    for weight, step in steps:
        weight.add_(step, alpha=NUDGE)
    yield
    for weight, step in steps:
        weight.sub_(step, alpha=NUDGE)
    policy.zero_grad()


def _scaled(gradient: torch.Tensor) -> torch.Tensor:
    """In place, by the root of its second moment. One batch tells that only by row and column, as in Adafactor."""
    squares = gradient.square()
    moment = squares.mean()
    if gradient.dim() > 1:
        moment = squares.mean(-1, keepdim=True) * (squares.mean(-2, keepdim=True) / moment)
    return gradient.div_(moment.sqrt()).nan_to_num_(0, 0, 0)
