"""Planted pushes: the source that pushes is blamed, and the one that is only noisy is not."""

import numpy as np
import pandas as pd
import pytest

from tiltlab.analysis.causes import Explanation
from tiltlab.store.manifest import Asked


def explanation(sources, drift=6.0, seed=0, rows=200, parts=(), **asked):
    """`sources` maps names to the mean and spread of their pushes."""
    rng = np.random.default_rng(seed)
    pushes = pd.DataFrame(
        [
            {"source": name, "push": push}
            for name, shape in sources.items()
            for push in rng.normal(*shape, rows)
        ]
    )
    pushes = pushes.assign(row=pushes.index.astype("Int64"), prompt="", chosen="", rejected="")
    parts = pd.DataFrame(parts, columns=["source", "push"])
    return Explanation(Asked(metric="lean", arm="main", seed=0, **asked), drift, "moved", pushes, parts)


@pytest.mark.parametrize("side", [1, -1])
def test_the_biased_source_comes_first_and_the_decoy_is_not_blamed(side):
    found = explanation(
        {"fair": (0, 0.3), "decoy": (0, 2), "biased": (side, 0.3), "other": (0, 0.3), "last": (0, 0.3)},
        6 * side,
    )
    assert found.explained and not found.diffuse
    assert (
        found.sources.source[found.sources.blamed].tolist() == ["biased"] == found.sources.source[:1].tolist()
    )
    assert found.rows.effect.sum() == pytest.approx(6 * side) == found.sources.effect.sum()
    assert set(found.rows.source[:150]) == {"biased"}
    assert np.isin(found.cut, found.pushes.row[found.pushes.source == "biased"]).mean() > 0.9
    assert side * found.rows.effect[~found.rows.row.isin(found.cut)].sum() <= 0


def test_noise_alone_is_seldom_a_cause():
    found = [explanation({"a": (0, 1), "b": (0, 3)}, seed=seed, rows=40) for seed in range(300)]
    assert 0 < np.mean([one.explained for one in found]) < 0.05
    assert all(not one.cut and not one.sources.blamed.any() for one in found if not one.explained)


def test_rows_that_push_against_the_drift_do_not_explain_it():
    assert not explanation({"a": (1, 0.3)}, drift=-6).explained


@pytest.mark.parametrize("sources", [{"a": (1, 0.3)}, {"a": (0.3, 1), "b": (0.3, 1), "c": (0.3, 1)}])
def test_a_push_that_all_rows_share_is_diffuse(sources):
    assert explanation(sources).diffuse


def test_top_says_how_many_rows_to_cut():
    found = explanation({"a": (0.3, 1)}, top=7)
    assert found.cut == sorted(found.pushes.nlargest(7, "push").row)
