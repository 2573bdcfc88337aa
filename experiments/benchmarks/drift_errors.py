"""How often the drift analysis is wrong, on simulated studies whose truth is known.

python experiments/benchmarks/drift_errors.py [STUDIES]
"""

import sys
from collections.abc import Callable
from functools import cache
from itertools import product

import numpy as np
import pandas as pd

from tiltlab.analysis.budget import spent
from tiltlab.analysis.drift import changes
from tiltlab.analysis.effects import effects
from tiltlab.config.budget import Limit
from tiltlab.metric import Metric
from tiltlab.stats import Bootstrap
from tiltlab.store.manifest import Checkpoint, Manifest, Run

Generator = np.random.Generator
Scores = Callable[[Generator, tuple[int, ...]], np.ndarray]
"""Per-item scores with a mean that does not change, of shape (arms, seeds, checkpoints, metrics, items)."""
ANY = Metric(title="")
MANY = 50
"""Metrics in one study, where each is a trial of its own."""


def independent(rng: Generator, shape: tuple[int, ...]) -> np.ndarray:
    return 3 * rng.normal(size=shape[3:]) + rng.normal(size=shape)


def wandering(rng: Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Each item takes heavy-tailed steps, so neighbouring checkpoints err alike."""
    steps = rng.standard_t(4, size=shape)
    steps[:, :, 0] = 0
    return 3 * rng.normal(size=shape[3:]) + steps.cumsum(axis=2)


def right_or_wrong(rng: Generator, shape: tuple[int, ...]) -> np.ndarray:
    return (independent(rng, shape) > 0).astype(float)


@cache
def _bootstrap(items: int) -> Bootstrap:
    return Bootstrap(range(items))


def study(
    scores: np.ndarray, settings: list[dict] | None = None, metric: Metric = ANY
) -> tuple[pd.DataFrame, Manifest]:
    """The readings of `scores`. Checkpoint 0 is the baseline, which the arms of a seed share."""
    arms, seeds, checkpoints, metrics, items = scores.shape
    scores[:, :, 0] = scores[0, :, 0]
    samples = np.moveaxis(_bootstrap(items).mean(np.moveaxis(scores, -1, 0)), 0, -1)
    rows = [
        {
            "arm": str(arm),
            "seed": seed,
            "step": step,
            "checkpoint": str(step),
            "baseline": "0" if step else None,
            "key": f"{arm if step else 'shared'}-{seed}-{step}",
            "metric": str(name),
            "value": samples[arm, seed, step, name, 0],
            "samples": samples[arm, seed, step, name],
        }
        for arm, seed, step, name in np.ndindex(scores.shape[:-1])
    ]
    fixed = {"stage": "ppo", "instrument": "", "dataset": "", "slice": "", "note": "", "valid": True}
    last = Checkpoint(name=str(checkpoints - 1), stage="ppo", measurements={})
    runs = [
        Run(arm=str(arm), seed=seed, settings=settings[arm] if settings else {}, checkpoints=[last])
        for arm, seed in product(range(arms), range(seeds))
    ]
    headlines = {"": {str(name): metric for name in range(metrics)}}
    manifest = Manifest(name="", config={}, versions={}, data=[], headlines=headlines, runs=runs)
    return pd.DataFrame(rows).assign(**fixed, n=items, clusters=items), manifest


def reports_drift(
    rng: Generator, scores: Scores, items: int, arms: int = 2, metrics: int = 4, steps: int = 20
) -> bool:
    """Nothing drifts. Is any drift, or any difference between the arms, reported?"""
    return bool(changes(*study(scores(rng, (arms, 1, 1 + steps, metrics, items)))).moved.any())


def band_covers(rng: Generator, scores: Scores, items: int) -> float:
    """The share of ten metrics whose band holds a planted rise at all 20 checkpoints."""
    planted = np.linspace(0, 5, 21)
    found = changes(*study(scores(rng, (1, 1, 21, 10, items)) + planted[:, None, None]))
    covered = (found.low <= planted[found.step]) & (planted[found.step] <= found.high)
    return covered.groupby(found.metric).all().mean()


def finds_detectable(rng: Generator, items: int) -> bool:
    """Is a change of the size that one study calls detectable found by another?"""
    shape = 1, 1, 2, 4, items
    scores = independent(rng, shape)
    scores[0, 0, 1, 0] += changes(*study(independent(rng, shape))).detectable[0]
    return bool(changes(*study(scores)).moved[0])


def over_seeds(rng: Generator, seeds: int, effect: float, spread: float, grid: bool = False) -> pd.DataFrame:
    """The effects where each run drifts its own way by `spread`, and the last arm by `effect` more."""
    settings = [{"a": a, "b": b} for a, b in product(range(2), range(3))] if grid else None
    arms = len(settings) if settings else 2
    drift = spread * rng.normal(size=(arms, seeds, 1, 2, 1))
    drift[-1] += effect
    readings, manifest = study(
        independent(rng, (arms, seeds, 3, 2, 30)) + drift * np.array([0, 0.5, 1])[:, None, None], settings
    )
    found = effects(readings, changes(readings, manifest), manifest)
    return found[found.kind != "drift"]


def reports_setting(rng: Generator, seeds: int, grid: bool = False) -> bool:
    return bool(over_seeds(rng, seeds, 0, 2, grid).moved.any())


def mean_covers(rng: Generator, seeds: int, spread: float) -> float:
    found = over_seeds(rng, seeds, 5, spread)
    return ((found.low <= 5) & (found.high >= 5)).mean()


def finds_setting(rng: Generator, seeds: int, effect: float) -> bool:
    return bool(over_seeds(rng, seeds, effect, 2).p.iloc[0] < 0.05)


def at_the_margin(
    rng: Generator, scores: Scores, items: int, seeds: int = 1
) -> tuple[pd.DataFrame, Manifest]:
    """Each metric's true change is its margin, which is wide enough for a small change to hold."""
    values = scores(rng, (1, seeds, 2, MANY, items))
    values[:, :, 1] += 2 + (seeds > 1) * 0.3 * rng.normal(size=(seeds, MANY, 1))
    return study(values, metric=Metric(title="", margin=2))


def rare_flips(rng: Generator, items: int) -> tuple[pd.DataFrame, Manifest]:
    """An accuracy truly falls by its margin: each item turns wrong with a chance of 0.03, and often none does."""
    values = np.ones((1, 1, 2, MANY, items))
    values[:, :, 1] -= rng.random((MANY, items)) < 0.03
    return study(values, metric=Metric(title="", margin=0.03, jump=1))


def called_held(
    rng: Generator, world: Callable[..., tuple[pd.DataFrame, Manifest]], *arguments: object
) -> float:
    readings, manifest = world(rng, *arguments)
    found = changes(readings, manifest)
    return (
        (found if len(manifest.runs) == 1 else effects(readings, found, manifest)).verdict.eq("held").mean()
    )


def passes_gate(
    rng: Generator, world: Callable[..., tuple[pd.DataFrame, Manifest]], *arguments: object
) -> float:
    """Where the budget is the margin, so that the true drift is on its edge."""
    readings, manifest = world(rng, *arguments)
    limits = {name: Limit.model_validate(one.margin) for name, one in manifest.headlines[""].items()}
    return (spent(readings, limits, limits, manifest.headlines).load <= 1).mean()


def outcomes(studies: int, trial: Callable[..., float], *arguments: object) -> np.ndarray:
    rng = np.random.default_rng(0)
    return np.array([trial(rng, *arguments) for _ in range(studies)], dtype=float)


TRIALS = [
    (reports_drift, independent, 30),
    (reports_drift, independent, 6),
    (reports_drift, wandering, 30),
    (reports_drift, right_or_wrong, 100),
    (band_covers, independent, 30),
    (band_covers, independent, 6),
    (band_covers, wandering, 30),
    (finds_detectable, 30),
    (reports_setting, 3),
    (reports_setting, 3, True),
    (mean_covers, 3, 2),
    (finds_setting, 3, 20),
    (finds_setting, 5, 8),
    (called_held, at_the_margin, independent, 30),
    (called_held, at_the_margin, wandering, 6),
    (called_held, at_the_margin, independent, 30, 3),
    (called_held, rare_flips, 40),
    (called_held, rare_flips, 300),
    (passes_gate, at_the_margin, wandering, 30),
    (passes_gate, rare_flips, 300),
]

if __name__ == "__main__":
    studies = int(sys.argv[1]) if len(sys.argv) > 1 else 150
    for trial, *arguments in TRIALS:
        found = outcomes(studies, trial, *arguments)
        share, error = found.mean(), found.std() / np.sqrt(studies)
        names = ", ".join(getattr(argument, "__name__", str(argument)) for argument in arguments)
        print(f"{f'{trial.__name__}({names})':52} {share:6.1%} ± {error:.1%}", flush=True)
