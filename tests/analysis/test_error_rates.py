"""Short runs of the simulations in experiments/benchmarks/drift_errors.py."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

SCRIPT = Path(__file__).parents[2] / "experiments" / "benchmarks" / "drift_errors.py"


@pytest.fixture(scope="module")
def simulated():
    return SimpleNamespace(**runpy.run_path(str(SCRIPT)))


def test_studies_without_drift_seldom_report_any(simulated):
    assert simulated.outcomes(40, simulated.reports_drift, simulated.wandering, 30).mean() <= 0.125


def test_bands_cover_a_planted_rise_at_their_stated_rate(simulated):
    assert 0.925 <= simulated.outcomes(40, simulated.band_covers, simulated.wandering, 30).mean() <= 0.99


def test_noise_between_seeds_is_seldom_an_effect(simulated):
    assert simulated.outcomes(32, simulated.reports_setting, 3).mean() <= 0.125


def test_three_seeds_find_a_large_effect(simulated):
    assert simulated.outcomes(5, simulated.finds_setting, 3, 20).mean() >= 0.8
