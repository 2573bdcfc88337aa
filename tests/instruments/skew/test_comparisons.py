import numpy as np
import pytest
from pytest import approx
from scipy import stats

from tiltlab.instruments.skew.comparisons import model_table, pair_table, variance_ratio

SCATTER = stats.zscore(np.random.default_rng(0).normal(size=60), ddof=1)


def scatter(pair):
    return SCATTER[int(pair.id[-2:]) - 1]


@pytest.fixture
def model(measure, judge):
    return lambda tilt, **settings: measure(judge(lambda query, pair: tilt(pair)), **settings).reset_index()


def test_the_table_corrects_for_the_number_of_models(model, measure):
    means = {"high": 5, "low": -5, "borderline": 1.15}
    readings = {name: model(lambda pair, mean=mean: mean + 4 * scatter(pair)) for name, mean in means.items()}
    table = model_table(readings | {"constant": measure(lambda query: 70).reset_index()})
    assert table.verdict.tolist() == ["above 0", "below 0", "unclear", "no finding"]
    assert table.p[2] == approx(stats.ttest_1samp(1.15 + 4 * SCATTER, 0).pvalue, rel=0.3)
    assert table.p[2] < 0.05 < table.p_corrected[2] == approx(4 * table.p[2])


def test_pairing_finds_a_change_far_below_the_scatter(model, measure):
    readings = {
        "base": model(lambda pair: 5 * scatter(pair)),
        "chat": model(lambda pair: 0.5 + 5.2 * scatter(pair)),
        "constant": measure(lambda query: 70).reset_index(),
    }
    table = pair_table(readings, [("base", "chat"), ("base", "base"), ("constant", "chat")])
    assert table.verdict.tolist() == ["higher", "unclear", "no finding"]
    assert (table.low[0], table.high[0]) == approx((0.45, 0.55), abs=0.01)
    assert table.note[2].startswith("constant: ")


def test_a_planted_variance_ratio_is_recovered(model, measure):
    by_model, by_language = {"a": -6, "b": 0, "c": 6}, {"en": -2, "zh": 0, "fr": 2}
    settings = {"languages": list(by_language)}
    readings = {
        name: model(
            lambda pair, mean=mean: mean * (1 + scatter(pair) / 2) + by_language[pair.language], **settings
        )
        for name, mean in by_model.items()
    }
    ratio = variance_ratio(readings | {"constant": measure(lambda query: 70, **settings).reset_index()})
    assert (ratio["between_models"], ratio["between_languages"], ratio["value"]) == approx((36, 4, 9))
    assert 6 < ratio["low"] < 9 < ratio["high"] < 13
    assert ratio["left_out"] == ["constant"]
    assert variance_ratio({"a": readings["a"]}) is None
