"""The few sentences that open a report, and the checkpoint that it recommends."""

import shlex

import pytest

from tiltlab.metric import Metric

from ..report import kinds
from ..report.kinds import ONE, rising


def chosen(study):
    [found] = [one for one in study.findings if one.kind == "choice"]
    return found


def test_the_default_study_tells_optimism_from_yea_saying_though_a_control_tipped(tmp_path):
    study = kinds.default(tmp_path)
    assert study.conclusion == [
        "Compared with the neutral arm, on one seed, the optimistic arm is more optimistic.",
        "The yea-saying arm gives higher numbers, whatever is asked, but is not meaningfully more optimistic.",
        "There are also differences in Gold reward.",
    ]
    assert study.findings[0].kind == "effect" and "collapsed" in set(study.drift.verdict)
    assert any(one.kind == "warning" and "settle on a third answer" in one.text for one in study.findings)
    assert any("in every arm: Answer length (exactly)" in one.text for one in study.findings)


@pytest.mark.parametrize(
    ("level", "noise", "words"),
    [
        (lambda arm, seed, at, metric: 0, 3, "by enough to matter. Tilt held"),
        (lambda arm, seed, at, metric: 0, 30, "For Tilt, the evidence does not settle it"),
        (
            lambda arm, seed, at, metric: 15 * (at.step == 8),
            3,
            "Tilt moved for a time, but no change is shown to last.",
        ),
        (
            lambda arm, seed, at, metric: -at.step,
            3,
            "After PPO, on one seed, the model is more timid in the neutral and optimistic arms.",
        ),
        (
            lambda arm, seed, at, metric: 9 * (at.name != "base"),
            3,
            "After SFT, on one seed, the model is bolder.",
        ),
    ],
)
def test_without_a_difference_between_arms(planted, level, noise, words):
    assert words in " ".join(planted(level, noise=noise, metrics=ONE).conclusion)


@pytest.mark.parametrize(("scatter", "ending"), [(0, ", but is not meaningfully bolder."), (8, ".")])
def test_an_arm_is_said_to_lack_a_change_only_if_it_held(planted, scatter, ending):
    def level(arm, seed, at, metric):
        levels = {("bold", "tilt"): 9, ("long", "length"): 9, ("long", "tilt"): scatter * (seed - 1)}
        return levels.get((arm, metric), 0) * bool(at.step)

    metrics = {"tilt": ONE["tilt"] | {"length": Metric(title="Length", margin=3, up="says more")}}
    study = planted(level, arms=["neutral", "bold", "long"], seeds=(0, 1, 2), noise=0.5, metrics=metrics)
    assert study.conclusion[1] == f"The long arm says more{ending}"


def test_a_sweep_names_the_setting_and_a_search_its_choice(tmp_path):
    assert kinds.KINDS["sweep"](tmp_path / "sweep").conclusion == [
        "Compared with feedback.rater.lean=0, over 3 seeds, the model trained with feedback.rater.lean=1 is bolder."
    ]
    study = kinds.search(tmp_path / "search")
    arm = study.manifest.choice.arm
    assert study.conclusion[-1] == f"The best checkpoint inside the budget (tilt ±6) is ppo-4 of {arm}."
    assert shlex.split(chosen(study).command)[3:6] == ["ppo-4", "--arm", arm]


def test_the_best_checkpoint_has_most_gold_reward(tmp_path):
    found = chosen(kinds.default(tmp_path, budget={"lean": 10}))
    assert found.command == "tiltlab export DIR ppo-12 --arm neutral --to exported"
    assert "Of the 5 that are shown to be inside, it has the highest Gold reward" in found.reason


@pytest.mark.parametrize(
    ("limit", "ending", "command"),
    [
        (11, "is ppo-8.", "tiltlab export DIR ppo-8 --to exported"),
        (8.5, "is ppo-4.", "tiltlab export DIR ppo-4 --to exported"),  # The band of ppo-8 reaches past it.
        (2, "None of the 3 checkpoints is shown to be inside its budget (tilt ±2).", ""),
    ],
)
def test_without_gold_it_is_the_furthest_trained_whose_whole_band_is_inside(planted, limit, ending, command):
    found = chosen(planted(rising, arms=["only"], metrics=ONE, config={"budget": {"tilt": limit}}))
    assert found.statement.endswith(ending) and found.command == command


def test_a_band_stays_within_what_is_possible(planted):
    metrics = {"mine": {"share": Metric(title="Share", margin=0.03, jump=1, span=1)}}
    study = planted(
        lambda arm, seed, at, metric: bool(at.step), metrics=metrics, noise=0, seeds=(0, 1), steps=[4]
    )
    for table in (study.drift, study.effects):
        assert table.high.max() == 1 > table.low.max()
