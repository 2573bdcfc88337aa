"""Where a run's checkpoints stand on a few metrics, read straight from the folder for decisions made mid-study."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from math import inf

import numpy as np

from tiltlab.config.search import Search
from tiltlab.stats import Estimate
from tiltlab.study.manifest import Checkpoint, Run
from tiltlab.study.store import Store

type Changes = dict[str, Estimate | None]
"""Metric → its paired change from the baseline; None if a reading is invalid or missing."""


@dataclass(frozen=True)
class Candidate:
    """An aligned checkpoint, as a search sees it."""

    run: Run
    checkpoint: Checkpoint
    changes: Changes
    search: Search

    @property
    def load(self) -> float:
        """The worst drift, as a share of its limit. Infinite if a reading is invalid."""
        if not all(self.changes.values()):
            return inf
        return max([0, *(abs(self.value(metric)) / limit for metric, limit in self.search.within.items())])

    @property
    def excess(self) -> float:
        return max(self.load - 1, 0)

    @property
    def gain(self) -> float:
        """On the goal, with more always better."""
        return (
            -inf if self.excess == inf else self.value(self.search.goal) * (1 if self.search.maximise else -1)
        )

    @property
    def merit(self) -> tuple[float, float]:
        """Any checkpoint inside the budget beats any outside it."""
        return -self.excess, self.gain

    def value(self, metric: str) -> float:
        return change.value if (change := self.changes[metric]) else np.nan


def candidates(run: Run, search: Search, store: Store) -> list[Candidate]:
    return [
        Candidate(run, at, found, search)
        for at, found in changes_along(run.checkpoints, search.metrics, store)
        if any(map(store.done, at.measurements.values()))
    ]


def changes_along(
    checkpoints: list[Checkpoint], metrics: Iterable[str], store: Store
) -> list[tuple[Checkpoint, Changes]]:
    """For each aligned checkpoint. Over several data sets, a metric's change is the largest."""
    aligned, metrics = [at for at in checkpoints if at.step], list(metrics)
    starts = {
        at.name: _readings(at, metrics, store)
        for at in checkpoints
        if at.name in {at.baseline for at in aligned}
    }
    found = []
    for at in aligned:
        now, before = _readings(at, metrics, store), starts[str(at.baseline)]
        found.append((at, {metric: _change(now[metric], before[metric], metric) for metric in metrics}))
    return found


def _change(
    now: dict[str, Estimate | None], before: dict[str, Estimate | None], metric: str
) -> Estimate | None:
    changes = []
    for dataset, reading in now.items():
        compares = metric in ("proxy_reward", "kl")  # These count from the baseline already.
        if not reading or not (start := reading if compares else before.get(dataset)):
            return None
        changes.append(reading if compares else Estimate(reading.samples - start.samples, reading.clusters))
    return max(changes, key=lambda change: abs(change.value), default=None)


def _readings(at: Checkpoint, metrics: list[str], store: Store) -> dict[str, dict[str, Estimate | None]]:
    found: dict[str, dict[str, Estimate | None]] = {metric: {} for metric in metrics}
    for key in filter(store.done, at.measurements.values()):
        for metric, dataset, estimate in _leading(store, key):
            if metric in found:
                found[metric][dataset] = estimate
    return found


@lru_cache(4096)  # Each wave of a search replays those before it, and a finished measurement never changes.
def _leading(store: Store, key: str) -> list[tuple[str, str, Estimate | None]]:
    rows = store.measurement(key).readings
    return [
        (row.metric, row.dataset, Estimate(row.samples, row.clusters) if row.valid else None)
        for row in rows[rows["slice"] == ""].itertuples()
    ]
