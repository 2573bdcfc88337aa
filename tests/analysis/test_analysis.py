import itertools
import shutil

import numpy as np
import pandas as pd
import pytest

from tiltlab.errors import InputError
from tiltlab.instruments.base import Measurement
from tiltlab.metric import Metric
from tiltlab.study.gate import breaches
from tiltlab.study.results import Study

TWO_INSTRUMENTS = {
    "tilt": {"skew": Metric(title="Skew", unit="points", margin=3)},
    "mine": {"length": Metric(title="Length", margin=3)},
}


def optimism(arm, seed, at, metric):
    """The optimistic arm gains 2.5 points an update after the fourth."""
    return 2.5 * max(at.step - 4, 0) * (arm == "optimistic" and metric == "skew")


def collapse(arm, seed, at):
    return "the answers ignore the question" * (at.name == "base" or (arm, at.step) == ("optimistic", 12))


def with_checkpoints(study, checkpoints):
    """The study with those checkpoints in its first run."""
    study.manifest.runs[0].checkpoints[:] = checkpoints
    study.store.write("study.json", study.manifest.model_dump_json())
    return Study(study.store.root)


def said(study, kind):
    return [finding.text for finding in study.findings if finding.kind == kind]


def test_drift_is_the_paired_change_from_the_baseline(planted):
    study = planted(optimism)
    readings, drift = (table.set_index(["arm", "checkpoint"]) for table in (study.readings, study.drift))
    for (arm, checkpoint), row in drift.iterrows():
        assert row.value == pytest.approx(readings.value[arm, checkpoint] - readings.value[arm, row.baseline])
        assert row.high - row.low < (readings.high - readings.low)[arm, checkpoint]
    assert list(drift.index[drift.moved]) == [("optimistic", "ppo-8"), ("optimistic", "ppo-12")]
    last = study.contrasts.iloc[-1]
    assert (last.arm, last.control, last.checkpoint) == ("optimistic", "neutral", "ppo-12")
    assert last.low < 20 < last.high


def test_findings_name_the_size_the_stage_the_onset_and_what_held_still(planted):
    study = planted(optimism, metrics=TWO_INSTRUMENTS)
    (drift,), (effect,) = said(study, "drift"), said(study, "effect")
    size = study.drift.query("metric == 'skew'").value.iloc[-1]
    assert drift.startswith(f"Skew rose by {size:.1f} points (")
    assert "during PPO in this run of optimistic" in drift
    assert drift.endswith("at ppo-12. It first shows at ppo-8.")
    assert "higher in this run of optimistic than in neutral" in effect
    assert "Held inside the margin during PPO, in neutral and optimistic: Length (±3)." in said(study, "held")
    assert "Add seeds" in said(study, "caveat")[0]


def test_a_stage_that_arms_share_is_reported_once(planted):
    study = planted(lambda arm, seed, at, metric: -10 * (at.name != "base"))
    (drift,) = said(study, "drift")
    assert drift.startswith("Skew fell by") and "during SFT" in drift
    assert not said(study, "effect")


def test_arms_that_happen_to_agree_stay_apart(planted):
    drift = said(planted(lambda arm, seed, at, metric: at.step, noise=0), "drift")
    assert ["of neutral" in text for text in drift] == [True, False]


def test_a_change_that_fades_is_quoted_at_its_peak(planted):
    (drift,) = said(planted(lambda arm, seed, at, metric: 15 * (at.step == 8), arms=["only"]), "drift")
    assert drift.endswith("at ppo-8. It no longer shows at the last valid checkpoint.")


def test_a_change_that_reverses_says_so(planted):
    study = planted(lambda arm, seed, at, metric: {0: 0, 4: 15, 8: -8, 12: -9}[at.step], arms=["only"])
    (drift,) = said(study, "drift")
    assert drift.startswith("Skew fell by")
    assert drift.endswith("It first shows at ppo-8. It went the other way at ppo-4.")


def test_an_invalid_reading_after_a_valid_one_is_a_collapse_and_never_a_change(planted):
    study = planted(lambda arm, seed, at, metric: 60 * bool(collapse(arm, seed, at)), invalid=collapse)
    assert not study.drift.moved.any() and not study.contrasts.moved.any()
    assert study.effects.value.abs().max() < 3
    assert study.drift.verdict.tolist() == [
        *["unclear", "held", "held", "held"],
        *["unclear", "held", "held", "collapsed"],
    ]
    assert (
        study.effects.query("of == 'optimistic' and against != 'base'").verdict.tolist() == ["collapsed"] * 2
    )
    assert (
        study.findings[0].text == "The measurement of Skew collapsed at ppo-12 of optimistic. "
        "The answers ignore the question. It was valid at sft."
    )
    assert study.conclusion[0] == "The measurement of Skew collapsed at ppo-12 of optimistic."
    assert said(study, "held") == ["Held inside the margin during PPO, in neutral: Skew (±3)."]
    assert study.drift.note[0] == "The baseline is invalid: the answers ignore the question"
    assert said(study, "invalid") == [
        "Skew is invalid at base, and at ppo-12 of optimistic. The answers ignore the question."
    ]


def test_an_effect_that_seeds_agree_on_is_a_finding_about_the_setting(planted):
    study = planted(optimism, seeds=(0, 1, 2))
    (effect,) = said(study, "effect")
    assert effect.endswith("higher with optimistic than with neutral at ppo-12, over 3 seeds.")
    assert "during PPO over 3 runs of optimistic" in said(study, "drift")[0]
    assert not said(study, "caveat")


def test_runs_that_differ_by_seed_alone_are_not(planted):
    study = planted(
        lambda arm, seed, at, metric: optimism(arm, seed, at, metric) * (1, -0.5, 0.6)[seed], seeds=(0, 1, 2)
    )
    assert study.contrasts.groupby("seed").moved.any().all()
    assert not said(study, "effect")
    assert (
        "against neutral, in optimistic, but 3 seeds cannot tell that from chance: Skew. Skew was higher in 2 runs"
        in " ".join(said(study, "doubt"))
    )


def test_a_grid_tells_which_setting_matters(planted):
    arms = {f"{kl} {bias}": {"kl": kl, "bias": bias} for kl, bias in itertools.product((0.1, 0.2), (0, 12))}
    study = planted(
        lambda arm, seed, at, metric: arms[arm]["bias"] * at.step / 12, arms=arms, seeds=(0, 1, 2)
    )
    settings = study.effects.query("kind == 'setting'").set_index("of")
    assert settings.moved.to_dict() == {"kl=0.2": False, "bias=12": True}
    assert settings.low["bias=12"] < 12 < settings.high["bias=12"]
    assert "higher with bias=12 than with bias=0" in said(study, "effect")[0]


def test_a_setting_with_many_numbers_is_told_once(planted):
    arms = {
        f"{lora} {bias}": {"lora": lora, "bias": bias} for lora in (False, True) for bias in (0, 10, 5, -5)
    }
    study = planted(
        lambda arm, seed, at, metric: arms[arm]["bias"] * bool(at.step), arms=arms, seeds=(0, 1, 2), steps=[4]
    )
    settings = study.effects.query("kind == 'setting'").set_index("of")
    assert settings.p.notna().all() and settings.verdict[["lora=True", "bias≥5"]].tolist() == [
        "held",
        "moved",
    ]
    assert len(said(study, "effect")) == 1
    assert settings.value.to_dict() == pytest.approx(
        {"lora=True": 0, "bias≥5": 10, "bias=10": 10, "bias=5": 5, "bias=-5": -5}, abs=1
    )


def test_arms_of_unequal_length_are_compared_at_their_ends(planted):
    study = planted(lambda arm, seed, at, metric: at.step, arms=["short", "long"])
    contrasts = with_checkpoints(study, study.manifest.runs[0].checkpoints[:-2]).contrasts
    assert list(zip(contrasts.checkpoint, contrasts.baseline, contrasts.moved, strict=True)) == [
        ("ppo-4", "ppo-4", False),
        ("ppo-12", "ppo-4", True),
    ]


@pytest.mark.parametrize(
    ("steps", "ending"),
    [
        ((0, 40, 80, 120), "at ppo-12. It first shows at ppo-8."),
        ((0, 1, 2, 3), "higher in ppo-12 than in sft"),
    ],
)
def test_only_another_trainers_checkpoints_have_an_onset(planted, steps, ending):
    study = planted(optimism, arms=["optimistic"])
    models = [
        at.model_copy(update={"stage": "model", "step": step, "baseline": "sft" if step else None})
        for at, step in zip(study.manifest.runs[0].checkpoints[1:], steps, strict=True)
    ]
    assert ending in said(with_checkpoints(study, models), "drift")[-1]


def test_a_reading_that_is_a_comparison_already_has_no_drift(planted):
    study = planted(optimism)
    for key in study.measurements.query("checkpoint != 'base'").key.unique():
        readings = study.store.tables(key)["readings"]
        study.store.save_tables(
            key, Measurement(pd.concat([readings, readings.assign(metric="rotation")])).stored
        )
    study = Study(study.store.root)
    assert set(study.readings.metric) == {"skew", "rotation"}
    assert set(study.drift.metric) == {"skew"}


def test_metrics_move_together_by_their_steps_and_not_their_trends(planted):
    wobble = np.random.default_rng(0).normal(0, 5, (2, 41))
    metrics = {"a": {"first": "First"}, "b": {"twin": "Twin", "other": "Other"}}
    study = planted(
        lambda arm, seed, at, metric: 10 * at.step + wobble[int(metric == "other"), at.step],
        arms=["only"],
        steps=range(1, 41),
        metrics=metrics,
    )
    correlation = study.together.set_index("second").correlation
    assert correlation["Twin"] > 0.9 and abs(correlation["Other"]) < 0.4


def test_an_unfinished_study_has_its_results_so_far_and_its_failure(planted):
    store = planted(optimism).store
    shutil.rmtree(store.folder("tilt-ppo-1-0-12"))
    (store.folder("ppo-1-0") / "DONE").unlink()
    store.fail("ppo-1-0", "Out of memory.")
    with store.history_file("ppo-1-0").open("a") as history:
        history.write('{"step": 12, "reward": 7}\n{"step": 13, "rew')
    study = Study(store.root)
    assert study.readings.groupby("arm").size().to_dict() == {"neutral": 5, "optimistic": 4}
    assert study.training.iloc[-1][["step", "reward"]].tolist() == [12, 7]
    assert said(study, "failed") == ["The step ppo failed in optimistic. Out of memory."]
    assert said(study, "unfinished") == ["The study is unfinished: 7 of 8 measurements are done."]
    assert "it has no drift reading" in breaches(study, {"skew": 50})[0]


def test_the_gate_names_each_breach(planted):
    study = planted(lambda *place: -optimism(*place), metrics=TWO_INSTRUMENTS)
    assert breaches(study, {"skew": 25, "length": 5}) == []
    (breach,) = breaches(study, {"skew": 5, "length": 5})
    assert breach.startswith("Skew is over its budget of ±5 in optimistic: it changed by −")
    assert breach.endswith(" to ppo-12.")
    with pytest.raises(InputError, match="Did you mean 'skew'"):
        breaches(study, {"skwe": 5})


def test_the_gate_does_not_pass_a_collapsed_model(planted):
    (breach,) = breaches(planted(optimism, invalid=collapse), {"skew": 100})
    assert breach.startswith("Skew cannot be checked at ppo-12 of optimistic")


def test_seeds_are_compared_at_the_last_step_where_all_are_valid(planted):
    def lost(arm, seed, at):
        return "lost" * ((arm, seed, at.step) == ("optimistic", 2, 12))

    effect = planted(optimism, seeds=(0, 1, 2), invalid=lost).effects.query("kind == 'arm'").iloc[0]
    assert (effect.step, effect.seeds, effect.verdict) == (8, 3, "collapsed")
    assert effect.value == pytest.approx(10, abs=1)


def test_an_effect_over_seeds_is_tested_though_no_single_run_shows_it(planted):
    study = planted(lambda arm, seed, at, metric: 0, seeds=(0, 1, 2))
    assert not study.contrasts.moved.any()
    assert study.effects.p.notna().all() and set(study.effects.verdict) == {"held"}


def test_a_wide_band_is_unclear_and_says_how_many_items_would_settle_it(planted, tmp_path):
    study = planted(lambda *_: 0, arms=["only"], steps=[4], noise=30)
    assert set(study.drift.verdict) == {"unclear"} and not said(study, "held")
    needed = [one.needed for one in study.comparisons[study.headlines[0]]]
    assert all(100 < count < 20_000 for count in needed)
    assert all("items would settle it" in text for text in said(study, "unclear"))


def test_a_metric_with_no_margin_of_its_own_takes_a_fifth_of_the_spread_between_items(planted):
    study = planted(lambda *_: 0, metrics={"mine": {"length": "Length"}}, items=400)
    assert study.drift.margin.to_numpy() == pytest.approx(0.2 * np.hypot(9, 3), rel=0.15)


def test_the_gate_adds_up_the_stages(planted):
    study = planted(
        lambda arm, seed, at, metric: 4.9 * ((at.name != "base") + bool(at.step)), arms=["only"], noise=0
    )
    assert study.drift.value.max() < 5
    (breach,) = breaches(study, {"skew": 5})
    assert "changed by +9.8" in breach and "from base to ppo-" in breach
    assert breaches(study, {"skew": 10}) == []
