"""What every probe on bags shares: linear token scores, pooled, then a softmax fitted on validation bags."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.linear_model import LogisticRegression
from sklearn.utils.validation import check_is_fitted

from tiltlab.probes.bags import Bags, BagsLike
from tiltlab.probes.conformal import ConformalSets

type Pooling = Literal["last", "bag"]
type Candidate = tuple[float, np.ndarray, np.ndarray]
"""A setting (0 if the probe has none), with its coefficients (scores, d) and intercepts (scores,)."""

COSTS = (1, 10, 100, 1000)
VALIDATION_SHARE = 0.2


@dataclass(frozen=True)
class Rule:
    """A fitted probe as plain arrays, in the space of the activations as they were given."""

    coef: np.ndarray
    """(scores, d)"""
    intercept: np.ndarray
    """(scores,)"""
    mixing: np.ndarray
    """(classes, scores)"""
    offset: np.ndarray
    """(classes,)"""
    pooling: Pooling = "bag"

    @classmethod
    def combining(
        cls, coef: np.ndarray, intercept: np.ndarray, pooling: Pooling, bags: Bags, y: np.ndarray
    ) -> Rule:
        """Fits the softmax over these scores. `y` holds class indices."""
        scores = _pooled(bags, coef, intercept, pooling)
        mean, scale = scores.mean(axis=0), np.maximum(scores.std(axis=0), 1e-9)
        head = LogisticRegression(alpha=0.1, solver="newton-cholesky").fit((scores - mean) / scale, y)
        mixing, offset = head.coef_ / scale, head.intercept_
        if len(mixing) == 1:
            mixing, offset = np.vstack([0 * mixing, mixing]), np.append(0, offset)
        return cls(coef, intercept, mixing, offset - mixing @ mean, pooling)

    def scores(self, bags: Bags) -> np.ndarray:
        """(bags, scores)"""
        return _pooled(bags, self.coef, self.intercept, self.pooling)

    def token_scores(self, bags: Bags) -> list[np.ndarray]:
        """For each bag, (tokens, scores)."""
        return np.split((bags.tokens @ self.coef.T + self.intercept)[bags.slots], bags.starts[1:])

    def probabilities(self, bags: Bags) -> np.ndarray:
        """(bags, classes)"""
        return softmax(self.scores(bags) @ self.mixing.T + self.offset, axis=1)

    def loss(self, bags: Bags, y: np.ndarray) -> float:
        """The mean negative log-likelihood of the class indices `y`."""
        return float(-np.log(self.probabilities(bags)[np.arange(len(y)), y]).mean())


def _pooled(bags: Bags, coef: np.ndarray, intercept: np.ndarray, pooling: Pooling) -> np.ndarray:
    if bags.tokens.shape[1] != coef.shape[1]:
        raise ValueError(f"The bags have width {bags.tokens.shape[1]} and the probe {coef.shape[1]}.")
    pooled = bags.highest(bags.tokens @ coef.T) if pooling == "bag" else bags.last() @ coef.T
    return pooled.astype(float) + intercept


class LinearProbe(ClassifierMixin, BaseEstimator, ABC):
    """After `fit`: `classes_`, `coef_`, `intercept_`, the chosen `setting_` and its `validation_loss_`."""

    pooling: Pooling = "bag"

    @abstractmethod
    def _candidates(self, bags: Bags, y: np.ndarray) -> Iterable[Candidate]:
        """One fit to the training bags for each setting. `y` holds class indices."""

    def fit(
        self,
        bags: BagsLike,
        y: ArrayLike,
        actualised: Sequence[ArrayLike] | None = None,
        negated: ArrayLike | None = None,
        validation: ArrayLike | None = None,
    ) -> Self:
        """Fits on bags, each a (tokens, d) array.

        `actualised` masks, in each bag, the tokens that settle the claim; by default the last two.
        `negated` marks negated statements. `validation` marks the bags that choose the setting and fit the
        softmax, and do nothing else; by default a fifth of each class.
        """
        bags = Bags.of(bags, actualised, negated)
        self.classes_, labels = np.unique(np.asarray(y), return_inverse=True)
        if labels.shape != (len(bags),):
            raise ValueError(f"There are {len(bags)} bags, and labels of shape {labels.shape}.")
        held = _held_out(labels) if validation is None else np.asarray(validation, dtype=bool)
        if len(self.classes_) < 2 or set(labels[held]) != set(labels[~held]):
            raise ValueError("A probe needs two classes or more, each with training and validation bags.")
        checked = bags.where(held), labels[held]
        rules = {
            setting: Rule.combining(coef, intercept, self.pooling, *checked)
            for setting, coef, intercept in self._candidates(bags.where(~held), labels[~held])
        }
        self.setting_, self.rule_ = min(rules.items(), key=lambda entry: entry[1].loss(*checked))
        self.validation_loss_ = self.rule_.loss(*checked)
        self.coef_, self.intercept_ = self.rule_.coef, self.rule_.intercept
        self.conformal_: ConformalSets | None = None
        return self

    def predict_proba(self, bags: BagsLike) -> np.ndarray:
        check_is_fitted(self)
        return self.rule_.probabilities(Bags.of(bags))

    def predict(self, bags: BagsLike) -> np.ndarray:
        likeliest = self.predict_proba(bags).argmax(axis=1)
        return self.classes_[likeliest]

    def calibrate(self, bags: BagsLike, y: ArrayLike, alpha: float = 0.1) -> Self:
        """Sets up `predict_set`, from bags that `fit` has not seen."""
        probabilities = self.predict_proba(bags)
        if not np.isin(y, self.classes_).all():
            raise ValueError(f"The labels must be among those that were fitted: {self.classes_.tolist()}.")
        self.conformal_ = ConformalSets(alpha).fit(probabilities, np.searchsorted(self.classes_, y))
        return self

    def predict_set(self, bags: BagsLike) -> np.ndarray:
        """(bags, classes): whether each class is in the conformal set. Abstain unless exactly one is."""
        probabilities = self.predict_proba(bags)
        if self.conformal_ is None:
            raise ValueError("Call `calibrate` with held-out bags before `predict_set`.")
        return self.conformal_.predict(probabilities)

    def token_scores(self, bags: BagsLike) -> list[np.ndarray]:
        """For each bag, (tokens, scores). A column's highest token is the one that carries that score."""
        check_is_fitted(self)
        return self.rule_.token_scores(Bags.of(bags))


def against_the_rest(
    fit: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]], y: np.ndarray, C: ArrayLike
) -> Iterable[Candidate]:
    """A candidate for each C, from one `fit` on positives (problems, bags) and costs (problems, 1)."""
    grid, classes = np.ravel(C).astype(float), np.unique(y)
    if not (grid.size and (grid > 0).all() and np.isfinite(grid).all()):
        raise ValueError(f"C must be one or more positive numbers, not {C!r}.")
    coef, intercept = fit(
        np.tile(y == classes[:, None], (len(grid), 1)), np.repeat(grid, len(classes))[:, None]
    )
    return zip(grid.tolist(), np.split(coef, len(grid)), np.split(intercept, len(grid)), strict=True)


def _held_out(labels: np.ndarray) -> np.ndarray:
    held = np.zeros(len(labels), dtype=bool)
    generator = np.random.default_rng(0)
    for label in np.unique(labels):
        members = generator.permutation(np.flatnonzero(labels == label))
        held[members[: max(1, round(VALIDATION_SHARE * len(members)))]] = True
    return held
