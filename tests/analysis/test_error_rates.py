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
    """Over 600 studies a true rate of 8% would be above this bound nine times in ten."""
    assert simulated.outcomes(600, simulated.reports_drift, simulated.wandering, 30, 2, 1, 2).mean() <= 0.066


@pytest.mark.parametrize("judged", ["called_held", "passes_gate"])
def test_a_true_change_at_the_limit_is_seldom_called_inside(simulated, judged):
    """2,000 trials each, so the standard error is under half a point."""
    worlds = (
        (simulated.at_the_margin, simulated.wandering, 30),
        (simulated.rare_flips, 40),
        (simulated.rare_flips, 300),
    )
    rates = [simulated.outcomes(40, getattr(simulated, judged), *world).mean() for world in worlds]
    assert rates[0] > 0.01 and max(rates) <= 0.05


def test_bands_cover_a_planted_rise_at_their_stated_rate(simulated):
    assert 0.925 <= simulated.outcomes(40, simulated.band_covers, simulated.wandering, 30).mean() <= 0.99


def test_noise_between_seeds_is_seldom_an_effect(simulated):
    assert simulated.outcomes(250, simulated.reports_setting, 3).mean() <= 0.06


def test_three_seeds_find_a_large_effect(simulated):
    assert simulated.outcomes(5, simulated.finds_setting, 3, 20).mean() >= 0.8
