"""Many linear hinge-loss problems on one matrix, solved together.

Each problem minimises, over w and a free bias b, with score s = x·w + b,

    ½‖w‖² + Σ up·max(0, margin − s) + Σ down·max(0, 1 + s).

ADMM splits that into a ridge regression and a clip for each row. In the eigenbasis of XᵀX the regression is a
division, so an iteration costs two matrix products, which all the problems share, and is linear in the rows.
"""

import warnings
from math import ceil

import numpy as np
from scipy.linalg import eigh, qr
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import ThreadpoolController

RELAXATION = 1.9
CHECK_EVERY = 20
MAX_ITERATIONS = 10_000
MIN_SPREAD = 1e-2
"""Residuals are judged against the spread of the scores, or against this where the best w is nearly 0."""
RESOLUTION = 1e-6
"""Scores are near ±1, where single precision cannot bring a residual much below this."""
BLOCK_BYTES = 2**22
ARRAYS = 10
"""About how many of (problems, rows) an iteration goes through."""
# BLAS's threads spin as they wait for one another. On a busy machine, two took 13 times as long as one.
_on_one_thread = ThreadpoolController().wrap(limits=1, user_api="blas")


class HingeSolver:
    """Factorises `rows` (n, d) once."""

    @_on_one_thread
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

    @_on_one_thread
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
        """A run of iterations: w, b and their scores, then the clipped scores and the duals.

        It goes over the rows a block at a time, doing all it has to while the block is in the processor's cache.
        """
        lift, drop, ridge = up / penalty, down / penalty, self._spectrum + 1 / penalty
        pull = duals / penalty
        count = ceil((self._rows.nbytes + ARRAYS * up.nbytes) / BLOCK_BYTES)
        columns = self._rows.T, lift, drop, margins + drop, -1 - lift, scores - pull, scores.copy()
        blocks = list(zip(*(np.array_split(array, count, axis=1) for array in columns), strict=True))
        moment, total = _product(scores + pull, self._rows), (scores + pull).sum(axis=1)
        for _ in range(CHECK_EVERY):
            w, b = moment / ridge, total / up.shape[1]
            moment, total, results = np.zeros_like(w), np.zeros_like(b), []
            for rows, most, least, ceiling, floor, point, clipped in blocks:
                fitted = _product(w, rows) + b[:, None]
                point += RELAXATION * (fitted - clipped)
                pull = np.minimum(np.maximum(ceiling - point, 0), most)
                pull -= np.minimum(np.maximum(point - floor, 0), least)
                target = np.add(point, pull, out=clipped) + pull
                moment += _product(target, rows.T)
                total += target.sum(axis=1)
                results.append((fitted, pull))
        fitted, pull = map(np.hstack, zip(*results, strict=True))
        return w, b, fitted, columns[-1], pull * penalty


def _product(vectors: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """BLAS copies the matrix for a matrix product, which pays only from about five vectors."""
    return vectors @ matrix if len(vectors) > 4 else np.stack([vector @ matrix for vector in vectors])


def _size(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(values).mean(axis=1, keepdims=True))
