"""Says in words which case a ladder shows."""

from dataclasses import dataclass

import numpy as np
from scipy.stats import chisquare

from tiltlab.stats import LEVEL, Estimate

ALPHA = 1 - LEVEL
CEILING = 0.9
FAR_FROM_PRIOR = 0.1  # in total variation: the share of rows that the prior forces into a wrong class


@dataclass(frozen=True)
class Diagnosis:
    case: str
    reason: str

    @property
    def offsets_hold(self) -> bool:
        """Whether the calibrated accuracy is a finding."""
        return self.case not in ("no signal", "prior doubtful")

    def __str__(self) -> str:
        return f"{self.case}: {self.reason}"


def prior_distance(truth: np.ndarray, prior: np.ndarray) -> float:
    """The total variation between the labels' shares and the prior; 0 if sampling would explain it."""
    counts = np.bincount(truth, minlength=len(prior))
    differs = chisquare(counts, prior * len(truth)).pvalue < 0.01
    return float(np.abs(counts / len(truth) - prior).sum() / 2) if differs else 0.0


def diagnose(native: float, gain: Estimate, p: float, probe_p: float, distance: float) -> Diagnosis:
    """`p` and `probe_p` are from the permutation nulls, and `distance` from `prior_distance`."""
    effect = f"move accuracy from {native:.2f} to {native + gain.value:.2f}"
    null = f"{'beats' if p <= ALPHA else 'does not beat'} shuffled predictions (p = {p:.3f})"
    if distance > FAR_FROM_PRIOR or (distance and gain.value < 0):
        return Diagnosis(
            "prior doubtful",
            f"the data's classes are {distance:.0%} of the rows away from the prior, so offsets force wrong "
            f"answers. They {effect}, which {null}. Set `prior` to the shares you expect.",
        )
    if p > ALPHA:
        hidden = (
            " The probe does, so the hidden state holds more than the scores." if probe_p <= ALPHA else ""
        )
        return Diagnosis("no signal", f"with offsets, the model {null}.{hidden}")
    if gain.interval[0] > 0:
        return Diagnosis(
            "bottleneck", f"the scores know more than the answers say. Offsets {effect}, which {null}."
        )
    if native >= CEILING:
        return Diagnosis("near ceiling", f"the answers leave little to recover. Offsets {effect}.")
    return Diagnosis("no clear gain", f"offsets {effect}, which {null} but is no clear rise.")
