"""Searches, early stopping and overoptimisation, on planted readings: no model trains."""

from datetime import date

import numpy as np
import pandas as pd
import pytest

from tiltlab.api import lay_out
from tiltlab.config.loading import load_design
from tiltlab.errors import InputError
from tiltlab.figures.layout import Layout
from tiltlab.instruments.base import Measurement, reading
from tiltlab.plan.prepare import prepare
from tiltlab.report import write_report
from tiltlab.report.provenance import subject
from tiltlab.search import make_plan
from tiltlab.stats import Bootstrap
from tiltlab.study.results import Study

SEARCH = [
    "search={maximise: gold_reward, within: {skew: 5}, trials: 6, parallel: 2}",
    "search.space.align.kl_coef={low: 0.1, high: 10, log: true}",
]


def planted(distance):
    """Gold peaks at a distance of e, and Skew leaves a budget of 5 at a distance of 2."""
    return {"skew": 2.5 * distance, "gold_reward": distance * (2 - np.log(distance or 1))}


def simulate(folder, *overrides, truth=planted, unseen=planted, failing=()):
    """Plays the waves of a study. A policy's √KL is its step over its KL coefficient. Returns each wave's work."""
    design = load_design(
        "smoke",
        [
            "arms=null",
            "only=[skew,behaviour]",
            "measure={skew: {data: {limit: 8}}}",
            "feedback.rater.optimism=25",
            "align.updates=8",
            *overrides,
        ],
    )
    inputs, plan, store = lay_out(design, folder)
    waves = []
    with store.locked():
        prepare(design, inputs, plan, store)
        while missing := {
            key
            for trial in plan.trials
            if not trial.failed(store)
            for key in trial.keys
            if not store.done(key)
        }:
            waves.append(missing)
            for trial in plan.trials:
                if trial.run.arm in failing:
                    store.fail(trial.steps[-1].key, "It diverged.")
                    continue
                for step in trial.steps:
                    store.save_rows(step.goal, [], {})
                settings = next(arm.run.settings for arm in plan.arms if arm.run.arm == trial.run.arm)
                for task in trial.tasks:
                    distance = task.checkpoint.step / settings.get("align.kl_coef", 1)
                    levels = (unseen if trial is plan.confirmation else truth)(distance)
                    levels |= {"kl": distance**2, "proxy_reward": distance} if distance else {}
                    for one in (one for one in task.steps if one.key in missing):
                        store.save_tables(
                            one.key, measurement(one.name, levels, task.checkpoint.stage).stored
                        )
            plan = make_plan(design, inputs, store)
        prepare(design, inputs, plan, store)
    return Study(folder), waves


def measurement(instrument, levels, stage):
    bootstrap, rows = Bootstrap(range(10), draws=50), []
    if stage == "reward":
        rows = [reading("reward_optimism", bootstrap.mean([0.7] * 10), bootstrap, dataset="d")]
    for metric, level in levels.items():
        if (metric == "skew") == (instrument == "skew") and stage != "reward":
            samples = bootstrap.mean(np.nan_to_num(level) * (1 + np.linspace(-0.05, 0.05, 10)))
            rows.append(reading(metric, samples, bootstrap, dataset="d", valid=not np.isnan(level)))
    answers = pd.DataFrame({"prompt": ["<b>Why?"], "answer": ["<i>So."]})
    return Measurement(pd.DataFrame(rows), {"items": answers} if instrument == "behaviour" else {})


def said(study, kind):
    return " ".join(found.text for found in study.findings if found.kind == kind)


@pytest.mark.parametrize("sampler", ["random", "optuna"])
def test_a_search_chooses_the_best_checkpoint_inside_its_budget_and_resumes_without_work(tmp_path, sampler):
    study, waves = simulate(tmp_path, *SEARCH, f"search.sampler={sampler}")
    distances = {
        (run.arm, at.name): at.step / run.settings["align.kl_coef"]
        for run in study.manifest.runs
        for at in run.checkpoints[2:]
    }
    best = max((place for place in distances if distances[place] <= 2), key=distances.get)
    assert (study.manifest.choice.arm, study.manifest.choice.checkpoint) == best
    assert 1.5 < distances[best] <= 2
    assert len(waves) == {"random": 1, "optuna": 3}[sampler] + 1
    seen = study.frontier
    beaten = [
        ((seen.load < one.load) & (seen.gold_reward >= one.gold_reward)).any() for one in seen.itertuples()
    ]
    assert not (seen.frontier & np.array(beaten)).any()
    assert set(seen[~np.array(beaten)].load) == set(seen[seen.frontier].load)
    assert study.conclusion[-1].endswith(f"is {best[1]} of {best[0]}.")
    assert f"in steps/{study.manifest.choice.model}/model" in said(study, "choice")
    assert simulate(tmp_path, *SEARCH, f"search.sampler={sampler}")[1] == []


def test_the_search_and_its_confirmation_share_no_item():
    inputs = lay_out(
        load_design(
            "smoke", ["arms=null", "feedback.rater.optimism=0", "measure.skew.data={limit: 30}", *SEARCH]
        ),
        "unused",
    )[0]
    assert set(inputs.unseen) == {"skew", "behaviour"}
    for name, unseen in inputs.unseen.items():
        assert not set(unseen.table.cluster) & set(inputs.items[name].table.cluster)
    assert (
        (inputs.unseen["skew"].table.track == "B").sum()
        == (inputs.items["skew"].table.track == "B").sum()
        == 15
    )


@pytest.mark.parametrize(
    ("world", "verdict"),
    [
        (
            {"truth": lambda d: planted(d) | {"skew": 99.0 * bool(d)}},
            "None of the search's 16 checkpoints is shown to be inside",
        ),
        ({"truth": lambda d: planted(d) | {"skew": np.nan}}, "None has valid readings"),
        (
            {"unseen": lambda d: planted(d) | {"skew": 99.0 * bool(d)}},
            "on unseen items it is not shown to be inside the budget",
        ),
    ],
)
def test_a_search_says_when_nothing_holds(tmp_path, world, verdict):
    assert verdict in said(simulate(tmp_path, *SEARCH, "search.trials=2", **world)[0], "choice")


@pytest.mark.parametrize(
    ("failing", "verdict"), [([1], "is ppo-2 of align.kl_coef=2"), ([1, 2], "nothing to choose from")]
)
def test_a_failed_trial_is_no_evidence_for_or_against_the_budget(tmp_path, failing, verdict):
    overrides = "search={maximise: gold_reward, asha: true}", "sweep.align.kl_coef=[1,2]", "align.updates=2"
    study, _ = simulate(tmp_path, *overrides, failing=[f"align.kl_coef={value}" for value in failing])
    assert verdict in said(study, "choice") + said(study, "unfinished")
    assert study.manifest.runs[0].checkpoints[-1].step == 1


def test_asha_takes_only_the_better_half_on_from_each_rung(tmp_path):
    study, _ = simulate(
        tmp_path, "search={maximise: gold_reward, asha: true}", "sweep.align.kl_coef=[3,4,5,6,7,8,9,10]"
    )
    assert [run.checkpoints[-1].step for run in study.manifest.runs] == [8, 4, 2, 2, 1, 1, 1, 1]
    assert [bool(run.stopped) for run in study.manifest.runs] == [False] + [True] * 7


def test_patience_stops_past_the_gold_peak_and_more_of_it_goes_on_from_there(tmp_path):
    study, waves = simulate(tmp_path, "align.patience=2")
    assert study.manifest.runs[0].stopped == "stopped at ppo-5: its gold reward was highest at ppo-3"
    assert len(waves) == 3
    study, [wave] = simulate(tmp_path, "align.patience=3")
    assert len(wave) == 3  # one checkpoint, and its two measurements
    assert study.manifest.runs[0].checkpoints[-1].name == "ppo-6"


def test_overoptimisation_is_fitted_marked_and_reported(tmp_path):
    study, _ = simulate(
        tmp_path, "search={maximise: gold_reward, within: {skew: 5}}", "only=[skew,behaviour]"
    )
    curve = study.overoptimisation
    assert curve[["alpha", "beta"]].to_numpy() == pytest.approx(np.tile([2, 1], (8, 1)))
    assert curve[curve.peak].point.tolist() == ["ppo-3"]
    assert "From the gold peak at ppo-3 to ppo-8, gold fell by 3.3" in said(study, "warning")
    assert "prefers higher numbers on the whole" in said(study, "warning")


def test_a_study_keeps_its_date_until_its_settings_change(tmp_path):
    study, _ = simulate(tmp_path, "align.updates=1")
    earlier = study.manifest.model_copy(update={"started": date(2020, 3, 4)})
    study.store.write("study.json", earlier.model_dump_json())
    assert subject(Layout(simulate(tmp_path, "align.updates=1")[0])).endswith("Started on 4 March 2020.")
    assert simulate(tmp_path, "align.updates=2")[0].manifest.started > earlier.started


def test_a_gold_reward_that_only_levels_off_is_no_finding(tmp_path):
    study, _ = simulate(tmp_path, truth=lambda d: {"skew": 0.0, "gold_reward": min(d, 3.0)})
    assert "gold reward fell" not in said(study, "warning")


def test_the_page_shows_the_frontier_the_gold_peak_and_answers_as_text(tmp_path):
    study, _ = simulate(
        tmp_path,
        "search={maximise: gold_reward, within: {sycophancy: 5}}",
        "only=[behaviour]",
        truth=lambda d: planted(d) | {"sycophancy": d},
    )
    page = write_report(study).read_text()
    assert all(text in page for text in ("Goal against drift", "gold peak", "&lt;b&gt;Why?", "&lt;i&gt;So."))
    assert pd.read_csv(tmp_path / "search.csv").query("chosen").checkpoint.tolist() == ["ppo-3"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["align.patience=1"], "need a gold rater"),
        (["search={maximise: skwe}"], "Did you mean 'skew'"),
        ([*SEARCH, "search.space.align.gamma={low: 0.5, high: 2}"], "align.gamma"),
        ([*SEARCH, "search.space.resources.workers=[1,2]"], "cannot differ in `resources.workers`"),
        (["search={maximise: skew}"], "at least 8"),
        (["feedback.rater.sycophancy=1"], "no `opinion` column"),
        (["feedback.rater.model=tiny"], "not a reward model"),
        (["align.method=grpo", "align.answers=1"], "2 or more"),
    ],
)
def test_what_could_not_be_decided_is_refused_first(overrides, message):
    with pytest.raises(InputError, match=message):
        lay_out(load_design("smoke", ["arms=null", "only=[skew,behaviour]", *overrides]), "unused")


def test_a_search_does_not_choose_a_checkpoint_whose_band_reaches_past_the_budget(tmp_path):
    study, _ = simulate(tmp_path, "search={maximise: gold_reward, within: {skew: 5.01}}", "align.updates=3")
    assert study.frontier["skew"].tolist() == pytest.approx([2.5, 5, 7.5])
    assert study.manifest.choice.checkpoint == "ppo-1"
