"""The analysis, on made-up scores whose answer is known."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import hypergeom
from sklearn.metrics import f1_score

from tiltlab.instruments.readout import Readout
from tiltlab.instruments.readout.controls import permutation_p
from tiltlab.instruments.readout.ladder import climb
from tiltlab.instruments.readout.scoring import Scores
from tiltlab.probes.offsets import OffsetCalibrator
from tiltlab.study.results import Study

from ...planted import PlantedFolder

LABELS = ["true", "false", "unknown"]
UNIFORM = np.full(3, 1 / 3)


def world(signal=3.0, bias=(0, 0, 0), shares=UNIFORM, hidden=6.0, rows=600, seed=0):
    """Items and their scores. Only the slot of the middle layer holds the answer."""
    rng = np.random.default_rng(seed)
    truth = rng.permutation(np.repeat(np.arange(3), np.rint(np.multiply(shares, rows)).astype(int)))
    items = pd.DataFrame(
        {
            "context": "",
            "question": "Claim.",
            "label": pd.Categorical.from_codes(truth, LABELS),
            "slice": "",
            "story": np.arange(rows) // 3,
            "split": np.repeat(["train", "validation", "test"], [rows // 3, rows // 6, rows // 2]),
        }
    )
    tokens = signal * np.eye(3)[truth] + rng.normal(size=(rows, 3))
    states = rng.normal(size=(rows, 3, 2, 3))
    states[:, 1, 1] += hidden * np.eye(3)[truth]
    return items, Scores(np.ones(rows, dtype=bool), tokens + bias, tokens, states, [2, 4, 6])


def measured(items, scores, prior=UNIFORM, baseline=None, full=False):
    return climb(items, scores, np.array(prior), "made-up", baseline, full)


def whole(measurement):
    return measurement.readings.query("slice == ''").set_index("metric")


@pytest.fixture(scope="module")
def bottleneck():
    return measured(*world(bias=(0, 0, 20)), full=True)


@pytest.fixture(scope="module")
def unbiased():
    return measured(*world())


def test_a_bottleneck_is_located_and_undone(bottleneck, unbiased):
    value = whole(bottleneck).value
    assert bottleneck.tables["cases"].case[0] == "bottleneck"
    assert min(value.probe_accuracy, value.logit_accuracy, value.calibrated_accuracy) > 0.9
    assert max(value.prompt_probe_accuracy, value.native_accuracy) < 0.42
    assert value.collapse == 1
    assert value.string_gap == pytest.approx(value.logit_accuracy - value.native_accuracy)
    assert value.rescued - value.lost == pytest.approx(value.offset_gain)
    assert bottleneck.tables["layers"].query("chosen and position == 'slot'").layer.tolist() == [4]
    offsets = bottleneck.readings.query("metric == 'offset'")
    assert ((offsets.low < 20) & (offsets.high > 20) & (offsets.high - offsets.low < 4)).all()
    assert unbiased.tables["cases"].case[0] == "near ceiling"


@pytest.mark.parametrize("rung", ["native", "calibrated"])
def test_readings_follow_from_the_stored_rows(bottleneck, rung):
    test, value = bottleneck.tables["items"].query("split == 'test'"), whole(bottleneck).value
    assert value[f"{rung}_accuracy"] == pytest.approx((test[rung] == test.label).mean())
    assert value[f"{rung}_macro_f1"] == pytest.approx(f1_score(test.label, test[rung], average="macro"))


def test_the_full_battery_has_the_curves(bottleneck):
    sizes = bottleneck.tables["fit_sizes"].groupby("fit_rows").accuracy
    assert sizes.size().to_dict() == {25: 30, 100: 30, 300: 1}
    assert sizes.mean()[25] < sizes.mean()[100]
    priors = bottleneck.tables["priors"].groupby("factor").accuracy.mean()
    assert priors[2.0] < priors[1.25] and priors[0.5] < priors[0.8]


def test_scores_without_signal_are_no_finding_even_if_the_probe_has_some():
    calibrated = whole(measured(*world(signal=0, bias=(0, 0, 20)))).loc["calibrated_accuracy"]
    assert not calibrated.valid
    assert calibrated.note.startswith("no signal") and "The probe does" in calibrated.note


def test_weak_unbiased_scores_show_no_gain():
    assert measured(*world(signal=1)).tables["cases"].case[0] == "no clear gain"


@pytest.mark.parametrize("bias", [(0, 0, 0), (0, 0, 20)])
def test_a_wrong_prior_is_never_a_gain(bias):
    skewed = world(bias=bias, shares=(0.8, 0.1, 0.1))
    doubtful = whole(measured(*skewed)).loc[["calibrated_accuracy", "offset_gain", "rescued"]]
    assert not doubtful.valid.any() and doubtful.note.str.contains("prior doubtful").all()
    right = whole(measured(*skewed, prior=(0.8, 0.1, 0.1))).loc["calibrated_accuracy"]
    assert right.valid and right.value > 0.93


def test_a_shift_in_bias_is_told_from_a_loss_of_knowledge(unbiased, tmp_path):
    shifted = measured(*world(bias=(0, 0, 20)), baseline=unbiased)
    assert whole(shifted).value.frozen_accuracy < 0.42 and whole(shifted).low.refit_gain > 0.4
    arms = {
        "shifted": shifted,
        "forgot": measured(*world(signal=1, hidden=1), baseline=unbiased),
        "same": unbiased,
    }
    about = {"name": "", "config": {}, "versions": {}, "data": []}
    folder = PlantedFolder(tmp_path).write_plan(
        {arm: {} for arm in arms}, [0], [1], {"readout": Readout().metrics}, base=False, **about
    )
    folder.write_measurements(lambda run, at, _: arms[run.arm] if at.step else unbiased)
    study = Study(tmp_path)
    verdicts = study.drift.dropna(subset="verdict").set_index(["arm", "metric", "slice"]).verdict.sort_index()
    assert (verdicts["same"] == "held").all()
    assert (
        verdicts["shifted", "predicted_share", "unknown"] == verdicts["shifted", "offset", "true"] == "moved"
    )
    assert (verdicts["shifted", "probe_accuracy", ""], verdicts["forgot", "probe_accuracy", ""]) == (
        "held",
        "moved",
    )
    assert "moved" not in set(verdicts["forgot", "predicted_share"])
    said = [found.statement for found in study.findings if "unknown” more often" in found.statement]
    assert said == [
        "After PPO, this run of shifted answers less accurately, and answers “unknown” more often."
    ]


def test_too_many_items_beyond_the_context_make_the_readings_invalid():
    for long, valid in ((60, True), (61, False)):
        items, scores = world()
        read = np.random.default_rng(0).permutation(600) >= long
        kept = Scores(read, scores.strings[read], scores.tokens[read], scores.states[read], scores.layers)
        accuracy = whole(measured(items, kept)).loc["native_accuracy"]
        assert accuracy.valid == valid and f"{long} of 600 items" in accuracy.note


def test_changing_test_rows_leaves_everything_fitted_unchanged(unbiased):
    items, scores = world()
    changed = items.index >= 450
    scores.states[changed] = scores.states[changed] * 100 + 50
    scores.strings[changed] += [0, 9, 0]
    items.loc[changed, ["label", "question"]] = "false", "Another."
    after = measured(items, scores).tables
    assert after["items"][~changed].equals(unbiased.tables["items"][~changed])
    assert after["labels"].offset.equals(unbiased.tables["labels"].offset)
    assert after["layers"].chosen.equals(unbiased.tables["layers"].chosen)


def test_the_tfidf_slice_holds_what_words_do_not_give_away():
    items, scores = world()
    items["question"] = np.where(items.index % 2, "It is " + items.label.astype(str), "Claim.")
    result = measured(items, scores)
    missed = result.tables["items"].query("split == 'test' and tfidf != label")
    assert "Words alone give 0.6" in whole(result).note.probe_accuracy
    assert set(missed.question) == {"Claim."}
    reading = result.readings.query("slice == 'tfidf-missed' and metric == 'native_accuracy'").iloc[0]
    assert (reading.n, reading.value) == (len(missed), pytest.approx((missed.native == missed.label).mean()))


def test_the_permutation_p_is_fishers_for_two_labels():
    truth, predicted = np.repeat([1, 0], 20), np.repeat([1, 0, 1, 0], [12, 8, 8, 12])
    assert permutation_p(predicted, truth, range(40)) == pytest.approx(hypergeom.sf(11, 40, 20, 20), abs=0.03)


@pytest.mark.parametrize("story_rows", [1, 6])
def test_without_signal_the_null_is_rejected_at_its_nominal_rate(story_rows):
    """Rows of a story share their label and most of their scores: a plain shuffle would see signal."""
    rng, stories = np.random.default_rng(0), np.arange(180) // story_rows
    rejected = 0
    for _ in range(200):
        fit, test = (
            rng.normal(size=(2, 180, 3))[:, stories] + rng.normal(scale=0.3, size=(2, 180, 3)) + [0, 0, 9]
        )
        predicted = OffsetCalibrator().fit(fit).predict(test)
        rejected += permutation_p(predicted, rng.integers(3, size=180)[stories], stories) <= 0.05
    assert 4 <= rejected <= 16  # the central 97% of Binomial(200, 0.05)
