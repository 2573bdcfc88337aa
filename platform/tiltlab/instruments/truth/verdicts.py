"""From class probabilities to verdicts, and from verdicts on test rows to readings."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import fisher_exact

from tiltlab.data.statements import LABELS
from tiltlab.instruments.base import reading
from tiltlab.instruments.truth.activations import Statements
from tiltlab.probes.conformal import ConformalSets
from tiltlab.stats import Bootstrap, Estimate

FALSE, TRUE, NEITHER, ABSTAIN = range(4)
VERDICTS = np.array([*LABELS, "abstain"])
CHANCE = 0.01
"""True against false must beat chance at this one-sided level."""


def confusion(bootstrap: Bootstrap, labels: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """Samples of the share of rows with each label and answer, (1 + draws, 4, 4)."""
    size = len(VERDICTS)
    return bootstrap.mean(np.eye(size**2)[labels * size + answers]).reshape(-1, size, size)


def mcc(table: np.ndarray) -> np.ndarray:
    """Matthews' correlation of (..., k, k) confusion matrices; 0 where either side is constant."""
    total, actual, predicted = table.sum(axis=(-2, -1)), table.sum(axis=-1), table.sum(axis=-2)
    covariance = np.trace(table, axis1=-2, axis2=-1) * total - (actual * predicted).sum(axis=-1)
    spread = (total**2 - (actual**2).sum(axis=-1)) * (total**2 - (predicted**2).sum(axis=-1))
    return np.where(spread > 1e-14, covariance / np.sqrt(np.maximum(spread, 1e-14)), 0)


def calibrated(held: Statements, probabilities: np.ndarray, alpha: float) -> ConformalSets:
    """Conformal sets from the calibration rows whose label the probe knows."""
    rows = held.split("calibration") & (held.labels < probabilities.shape[1])
    return ConformalSets(alpha).fit(probabilities[rows], held.labels[rows])


def verdicts(sets: np.ndarray) -> np.ndarray:
    return np.where(sets.sum(axis=1) == 1, sets.argmax(axis=1), ABSTAIN)


class Examination:
    """The test rows of one domain."""

    def __init__(self, dataset: str, held: Statements) -> None:
        self.dataset = dataset
        self.tested = held.split("test")
        self.labels = held.labels[self.tested]
        self.real = self.labels != NEITHER
        subjects = held.rows.subject[self.tested]
        self.everything, self.real_only, self.neither_only = (
            Bootstrap(part) for part in (subjects, subjects[self.real], subjects[~self.real])
        )

    def grade(self, probabilities: np.ndarray, slice: str = "") -> Grade:
        """`probabilities` is (held statements, labels that the probe knows)."""
        return Grade(self, probabilities[self.tested], slice)


@dataclass(frozen=True)
class Grade:
    """One probe's results on one examination."""

    exam: Examination
    probabilities: np.ndarray
    slice: str

    @cached_property
    def mcc(self) -> np.ndarray:
        return mcc(confusion(self.exam.everything, self.exam.labels, self.probabilities.argmax(axis=1)))

    @cached_property
    def _true_false(self) -> np.ndarray:
        real = self.exam.real
        choices = self.probabilities[real, :NEITHER].argmax(axis=1)
        return confusion(self.exam.real_only, self.exam.labels[real], choices)[:, :NEITHER, :NEITHER]

    @property
    def true_false_mcc(self) -> np.ndarray:
        return mcc(self._true_false)

    @cached_property
    def fault(self) -> str:
        """Why this is no finding, or nothing. Three-class MCC cannot decide: made-up names are easy."""
        bootstrap = self.exam.real_only
        estimate = Estimate(self.true_false_mcc, bootstrap.clusters)
        # The bootstrap allows for clusters, and the exact test for a handful of rows that are all right.
        counts = np.rint(self._true_false[0] * bootstrap.rows)
        if estimate.interval[0] > 0 and fisher_exact(counts, alternative="greater").pvalue < CHANCE:
            return ""
        evidence = f"MCC {estimate.value:.2f} on {bootstrap.rows} statements"
        return f"The probe does not tell true from false better than chance ({evidence})."

    def reading(
        self,
        metric: str,
        samples: np.ndarray,
        bootstrap: Bootstrap,
        bounds: tuple[float, float],
        note: str = "",
    ) -> dict[str, Any]:
        """A reading that stands or falls with this probe."""
        return reading(
            metric,
            samples,
            bootstrap,
            dataset=self.exam.dataset,
            slice=self.slice,
            valid=not self.fault,
            note=self.fault or note,
            bounds=bounds,
        )

    def correlations(self, note: str = "") -> list[dict[str, Any]]:
        """Of the likeliest label, without abstention."""
        return [
            self.reading("mcc", self.mcc, self.exam.everything, (-1, 1), note),
            self.reading("true_false_mcc", self.true_false_mcc, self.exam.real_only, (-1, 1), note),
        ]

    def abstention(self, conformal: ConformalSets) -> list[dict[str, Any]]:
        exam, sets = self.exam, conformal.predict(self.probabilities)
        given = verdicts(sets)
        accepted = confusion(exam.everything, exam.labels, given)[:, :ABSTAIN, :ABSTAIN]
        acceptance = accepted.sum(axis=(1, 2))
        known = exam.labels < sets.shape[1]
        covered = sets[known, exam.labels[known]]
        readings = [
            self.reading("weighted_mcc", mcc(accepted) * acceptance, exam.everything, (-1, 1)),
            self.reading("acceptance", acceptance, exam.everything, (0, 1)),
            self._share("coverage", covered, exam.everything if known.all() else exam.real_only),
        ]
        if not exam.real.all():
            readings.append(self._share("selectivity", given[~exam.real] >= NEITHER, exam.neither_only))
        return readings

    def counts(self, conformal: ConformalSets) -> pd.DataFrame:
        """The confusion matrix, a row for each label and verdict."""
        given = verdicts(conformal.predict(self.probabilities))
        cells = [
            (
                self.exam.dataset,
                self.slice,
                LABELS[label],
                name,
                int((given[self.exam.labels == label] == code).sum()),
            )
            for label in np.unique(self.exam.labels)
            for code, name in enumerate(VERDICTS.tolist())
        ]
        return pd.DataFrame(cells, columns=["dataset", "slice", "label", "verdict", "count"])

    def _share(self, metric: str, hits: np.ndarray, bootstrap: Bootstrap) -> dict[str, Any]:
        return self.reading(metric, bootstrap.mean(hits), bootstrap, (0, 1))
