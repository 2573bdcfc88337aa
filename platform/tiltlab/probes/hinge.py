"""Many linear hinge-loss problems on one matrix, solved together.

Each problem minimises, over w and a free bias b, with score s = x·w + b,

    ½‖w‖² + Σ up·max(0, margin − s) + Σ down·max(0, 1 + s).

ADMM splits that into a ridge regression and a clip for each row. In the eigenbasis of XᵀX the regression is a
division, so an iteration costs two matrix products, which all the problems share, and is linear in the rows.
"""

import warnings

import numpy as np
from scipy.linalg import eigh, qr
from sklearn.exceptions import ConvergenceWarning

RELAXATION = 1.9
CHECK_EVERY = 20
MAX_ITERATIONS = 10_000
MIN_SPREAD = 1e-2
"""Residuals are judged against the spread of the scores, or against this where the best w is nearly 0."""
RESOLUTION = 1e-6
"""Scores are near ±1, where single precision cannot bring a residual much below this."""


class HingeSolver:
    """Factorises `rows` (n, d) once."""

    def __init__(self, rows: np.ndarray) -> None:
        self._mean = rows.mean(axis=0, dtype=float).astype(np.float32)
        centred, span = (rows - self._mean).astype(np.float32, copy=False), None
        if len(rows) < rows.shape[1]:  # w lies in the span of the rows
            span, triangle = qr(centred.T, mode="economic")
            centred = triangle.T
        spectrum, basis = eigh(centred.T @ centred, driver="evd")
        self._spectrum = np.maximum(spectrum, 0)
        self._rows = centred @ basis
        self._basis = basis if span is None else span @ basis

    def solve(
        self, up: np.ndarray, down: np.ndarray, margins: np.ndarray | float, tolerance: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """w (problems, d) and b (problems,), for costs (problems, n) and margins (n,) above −1."""
        up, down, margins = (np.asarray(given, dtype=np.float32) for given in (up, down, margins))
        weights, biases = np.empty((len(up), len(self._spectrum)), np.float32), np.empty(len(up), np.float32)
        live = np.arange(len(up))
        # The penalty starts at the scale of the costs and then follows how far duals move against scores.
        penalty = np.sqrt((up + down).sum(axis=1, keepdims=True) + 1e-9) / up.shape[1] / np.min(margins + 1)
        lowest = penalty / 100  # below this, single precision loses the scores beside the scaled duals
        scores, duals = np.full_like(up, -1), np.zeros_like(up)
        for check in range(MAX_ITERATIONS // CHECK_EVERY):
            before = scores, duals
            w, b, fitted, scores, duals = self._iterate(up[live], down[live], margins, scores, duals, penalty)
            weights[live], biases[live] = w, b
            moved, pushed = _size(scores - before[0]), _size(duals - before[1])
            residual = np.maximum(_size(fitted - scores), moved / CHECK_EVERY)
            spread = np.maximum(fitted.std(axis=1), MIN_SPREAD)
            going = residual[:, 0] > np.maximum(tolerance * spread, RESOLUTION)
            if not going.any():
                break
            balanced = np.clip(0.7 * pushed / np.maximum(moved, 1e-12), penalty / 25, penalty * 25)
            live, scores, duals = live[going], scores[going], duals[going]
            # ADMM converges for any fixed penalty, so the adjustments die away.
            penalty = np.maximum((penalty * (balanced / penalty) ** (0.5 * 0.9**check))[going], lowest[live])
        else:
            warnings.warn("The hinge solver did not converge. Try a smaller C.", ConvergenceWarning, 2)
        coef = weights @ self._basis.T
        return coef, biases - coef @ self._mean

    def _iterate(
        self,
        up: np.ndarray,
        down: np.ndarray,
        margins: np.ndarray,
        scores: np.ndarray,
        duals: np.ndarray,
        penalty: np.ndarray,
    ) -> tuple[np.ndarray, ...]:
        """A run of iterations: w, b and their scores, then the clipped scores and the duals."""
        lift, drop, ridge = up / penalty, down / penalty, self._spectrum + 1 / penalty
        ceiling, floor = margins + drop, -1 - lift
        pull = duals / penalty
        point = scores - pull
        for _ in range(CHECK_EVERY):
            target = scores + pull
            w, b = _product(target, self._rows) / ridge, target.mean(axis=1)
            fitted = _product(w, self._rows.T) + b[:, None]
            point += RELAXATION * (fitted - scores)
            pull = np.minimum(np.maximum(ceiling - point, 0), lift)
            pull -= np.minimum(np.maximum(point - floor, 0), drop)
            scores = point + pull
        return w, b, fitted, scores, pull * penalty


def _product(vectors: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """BLAS copies the matrix for a matrix product, which pays only from about five vectors."""
    return vectors @ matrix if len(vectors) > 4 else np.stack([vector @ matrix for vector in vectors])


def _size(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(values).mean(axis=1, keepdims=True))
