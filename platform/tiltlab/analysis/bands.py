"""Intervals and p-values that hold across checkpoints, across seeds and across many claims."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq
from scipy.special import ndtr, ndtri, owens_t, stdtr, stdtrit

from tiltlab.stats import LEVEL, Estimate

ALPHA = 1 - LEVEL
POWER = 0.8
SMALLEST_TAIL = 1e-30
MOST_SEEDS = 100


class Curve:
    """One change, followed along checkpoints, with a band that holds at all of them together.

    The chance that any checkpoint strays is at most that the first does, plus that each does while the one
    before it does not (the Hunter-Worsley bound on the largest t). Unlike a quantile of the draws, the bound
    needs few draws and reaches the small p-values that Holm's method asks for.
    """

    def __init__(self, changes: Sequence[Estimate], counted: np.ndarray) -> None:
        """Only the `counted` checkpoints widen the band."""
        self.value = np.array([change.value for change in changes])
        self.error = np.array([change.standard_error for change in changes])
        self.freedom = np.array([change.degrees_of_freedom for change in changes])
        draws = [change.samples[1:] for change in compress(changes, counted & (self.error > 0))]
        likeness = _neighbours_likeness(np.array(draws)) if len(draws) > 1 else np.empty(0)
        self._turns = np.sqrt((1 - likeness) / (1 + likeness))

    def half_width(self, alpha: float = ALPHA) -> np.ndarray:
        return -stdtrit(self.freedom, self._tail(alpha)) * self.error

    def p(self) -> np.ndarray:
        """The `alpha` at which the band would touch 0, at each checkpoint."""
        with np.errstate(divide="ignore", invalid="ignore"):
            t = np.where((self.value == 0) & (self.error == 0), 0, np.abs(self.value) / self.error)
        tail = np.maximum(stdtr(self.freedom, -t), SMALLEST_TAIL)
        return np.minimum(self._any_strays(-ndtri(tail)), 1)

    def detectable(self, alpha: float) -> np.ndarray:
        """The true change that a band at `alpha` would show with probability `POWER`."""
        return self.half_width(alpha) + stdtrit(self.freedom, POWER) * self.error

    def _any_strays(self, z: ArrayLike) -> np.ndarray:
        z = np.asarray(z)
        return 2 * ndtr(-z) + 4 * owens_t(z[..., None], self._turns).sum(axis=-1)

    def _tail(self, alpha: float) -> float:
        return ndtr(-brentq(lambda z: self._any_strays(z) - alpha, 0, 40, xtol=1e-9))


def _neighbours_likeness(draws: np.ndarray) -> np.ndarray:
    """The size of each row's correlation with the next."""
    centred = draws - draws.mean(axis=1, keepdims=True)
    units = centred / np.linalg.norm(centred, axis=1, keepdims=True)
    return np.minimum(np.abs(np.vecdot(units[:-1], units[1:])), 1)


class SeedMean:
    """The mean of a change over seeds, uncertain both in which seeds and in which items were drawn.

    Each source has its own t quantile (Banerjee's interval). Pooling their degrees of freedom would be too
    sure whenever two or three seeds happen to agree.
    """

    def __init__(self, changes: Sequence[Estimate]) -> None:
        samples = np.array([change.samples for change in changes])  # (seeds, 1 + draws)
        items = Estimate(samples.mean(axis=0), min(change.clusters for change in changes))
        self.value = items.value
        self._errors = np.array([items.standard_error, samples[:, 0].std(ddof=1) / np.sqrt(len(samples))])
        self._freedom = np.array([items.degrees_of_freedom, len(samples) - 1])

    def half_width(self, alpha: float = ALPHA) -> float:
        return float(np.hypot(*stdtrit(self._freedom, alpha / 2) * self._errors))

    def p(self) -> float:
        if self.value == 0 or np.isnan(self.half_width()):
            return 1.0
        if self.half_width(SMALLEST_TAIL) <= abs(self.value):
            return SMALLEST_TAIL
        log_p = brentq(lambda log: self.half_width(np.exp(log)) - abs(self.value), np.log(SMALLEST_TAIL), 0)
        return float(np.exp(log_p))

    def detectable(self, alpha: float) -> float:
        return self.half_width(alpha) + self.half_width(2 * (1 - POWER))

    def seeds_needed(self, margin: float, alpha: float) -> float:
        """With which a mean like this would be inside `margin`, or differ from 0 at `alpha`. NaN if none would do."""
        now = self._freedom[1] + 1
        seeds = np.arange(now + 1, MOST_SEEDS + 1)

        def half_widths(level: float) -> np.ndarray:
            between = stdtrit(seeds - 1, level / 2) * self._errors[1] * np.sqrt(now / seeds)
            return np.hypot(stdtrit(self._freedom[0], level / 2) * self._errors[0], between)

        settled = (abs(self.value) + half_widths(ALPHA) <= margin) | (half_widths(alpha) < abs(self.value))
        return float(seeds[settled][0]) if settled.any() else np.nan


def holm(p: ArrayLike) -> np.ndarray:
    """Holm's adjusted p-values: those below α hold together with probability 1 − α."""
    p = np.asarray(p, dtype=float)
    order = np.argsort(p)
    adjusted = np.empty_like(p)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1))
    return np.minimum(adjusted, 1)
