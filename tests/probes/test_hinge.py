import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import LinearConstraint, minimize
from sklearn.svm import SVC
from threadpoolctl import ThreadpoolController

from tiltlab.probes import hinge
from tiltlab.probes.hinge import HingeSolver


def objective(rows, w, b, up, down, margins):
    scores = rows @ w + b
    return w @ w / 2 + up @ np.maximum(0, margins - scores) + down @ np.maximum(0, 1 + scores)


@pytest.mark.parametrize("block", [hinge.BLOCK_BYTES, 2**13])
@pytest.mark.parametrize("shape", [(200, 10), (40, 120)])
def test_each_problem_of_a_batch_equals_libsvm(shape, block, monkeypatch):
    monkeypatch.setattr(hinge, "BLOCK_BYTES", block)
    generator = np.random.default_rng(0)
    rows = generator.normal(size=shape) + 3
    positive = rows[:, 0] + generator.normal(size=len(rows)) > 3.4
    costs = np.geomspace(0.05, 3, 6)[:, None] * generator.exponential(size=len(rows))
    coef, intercept = HingeSolver(rows).solve(costs * positive, costs * ~positive, 1, 1e-5)
    for w, b, cost in zip(coef, intercept, costs, strict=True):
        peer = SVC(kernel="linear", tol=1e-8).fit(rows, positive, sample_weight=cost)
        np.testing.assert_allclose(rows @ w + b, peer.decision_function(rows), atol=5e-3)


@given(st.integers(0, 10_000))
def test_rows_pulled_both_ways_with_any_margin_reach_the_optimum(seed):
    generator, n, d = np.random.default_rng(seed), 12, 3
    rows, margins = generator.normal(size=(n, d)), generator.uniform(-0.9, 1, n)
    up, down = generator.exponential(size=(2, n)) * (generator.random((2, n)) < 0.7)
    design = np.column_stack([rows, np.ones(n)])
    slack = LinearConstraint(
        np.hstack([np.vstack([design, -design]), np.eye(2 * n)]), [*margins, *np.ones(n)]
    )
    best = minimize(
        lambda x: x[:d] @ x[:d] / 2 + np.append(up, down) @ x[d + 1 :],
        np.zeros(d + 1 + 2 * n),
        method="SLSQP",
        bounds=[(None, None)] * (d + 1) + [(0, None)] * (2 * n),
        constraints=slack,
    )
    (w,), (b,) = HingeSolver(rows).solve(up[None], down[None], margins, 1e-5)
    assert objective(rows, w, b, up, down, margins) == pytest.approx(best.fun, abs=1e-3)


def test_it_iterates_on_one_thread_and_leaves_the_callers_as_they_were(monkeypatch):
    blas, seen, stock = ThreadpoolController().select(user_api="blas"), set(), hinge._product

    def threads():
        return {library["num_threads"] for library in blas.info()}

    monkeypatch.setattr(hinge, "_product", lambda *given: seen.update(threads()) or stock(*given))
    with blas.limit(limits=2):
        HingeSolver(np.eye(4)).solve(np.eye(4)[:1], 1 - np.eye(4)[:1], 1, 1e-2)
        assert (seen, threads()) == ({1}, {2})
