import os
import shutil
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiltlab.api import lay_out
from tiltlab.config.loading import load_design
from tiltlab.errors import InputError
from tiltlab.links import link
from tiltlab.plan.retention import check_weights_remain, expired, mend, tidy
from tiltlab.store.folder import Store

SETTINGS = ["only=[skew,behaviour]", "align.updates=3", "align.rounds=2"]


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    design = load_design("smoke", SETTINGS)
    _, plan, store = lay_out(design, tmp_path_factory.mktemp("study"))
    return design.config, plan, store


@pytest.fixture
def study(planned):
    shutil.rmtree(planned[2].root / "steps", ignore_errors=True)
    return planned


def keeping(config, keep):
    return config.model_copy(update={"resources": config.resources.model_copy(update={"keep": keep})})


def save(store, key, weights=True):
    with store.writing(key) as folder:
        file = store.weights(key) / "model.safetensors" if weights else folder / "table"
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(bytes(100))


def jobs(plan):
    """What must be done before each piece of work, the models that it opens, and whether it writes one."""
    found = {}
    for step in plan.steps:
        reads, before = list(step.models.values()), list(step.rows)
        for key in step.exports.values():
            found[key], before = (before, reads, True), [key]
        found[step.key] = before, reads, step.kind in ("sft", "reward")
    for task in plan.tasks:
        for one in task.steps:
            others = [one.companions.reference, one.companions.reward] if one.companions else []
            found[one.key] = [], [task.weights.location, *others], False
    return found


def finish(plan, store, but=()):
    for key, (_, _, weights) in jobs(plan).items():
        if key not in but:
            save(store, key, weights)


def with_weights(store):
    return {file.parents[1].name for file in store.root.glob("steps/*/model/*.safetensors")}


@given(st.randoms(use_true_random=True), st.sampled_from(["final", "none"]))
def test_in_any_order_no_work_finds_its_model_deleted(planned, random, keep):
    config, plan, store = planned
    left, done, deleted = jobs(plan), set(), set()

    class Imagined(Store):
        def done(self, key):
            return key in done

    while left:
        models = {key: [model.split("/")[-2] for model in reads] for key, (_, reads, _) in left.items()}
        key = random.choice([key for key in left if not left.keys() & {*left[key][0], *models[key]}])
        assert not deleted & set(models[key])
        done.add(key)
        del left[key]
        deleted |= expired(plan, keeping(config, keep), Imagined(store.root), over=False)
    assert len(deleted) == {"final": 2 * 2 * 2, "none": 1 + 2 * 2 * (1 + 3)}[keep]


@pytest.mark.parametrize(
    ("keep", "names"),
    [
        ("all", ["sft", *(f"ppo-{n}" for n in range(1, 7))]),
        ("final", ["sft", "ppo-3", "ppo-6"]),
        ("none", []),
    ],
)
def test_each_rule_keeps_what_it_says(study, keep, names):
    config, plan, store = study
    finish(plan, store)
    tidy(plan, keeping(config, keep), store)
    policies = [task for task in plan.trials[0].tasks if task.checkpoint.stage != "reward"]
    assert [task.checkpoint.name for task in policies if task.weights.step in with_weights(store)] == names
    assert all(map(store.done, plan.keys))


def test_a_checkpoint_whose_measurement_failed_stays_with_the_models_beside_it(study):
    config, plan, store = study
    task = plan.trials[0].tasks[-2]
    finish(plan, store, but=[task.steps[-1].key])
    store.fail(task.steps[-1].key, "cause")
    tidy(plan, keeping(config, "none"), store)
    assert sorted(key.split("-")[0] for key in with_weights(store)) == ["ppo", "reward", "sft"]
    assert task.weights.step in with_weights(store)


def test_a_run_stopped_early_keeps_its_peak_and_drops_its_state(tmp_path):
    design = load_design("smoke", ["align.updates=9", "align.patience=2", "resources.keep=final"])
    _, plan, store = lay_out(design, tmp_path)
    trial = plan.arms[0]
    stage = replace(trial.steps[-1], until=5)
    run = trial.run.model_copy(update={"stopped": "past its peak"})
    plan = replace(plan, arms=[replace(trial, run=run, steps=[*trial.steps[:-1], stage])])
    finish(plan, store, but=[stage.key, *(stage.exports[update] for update in range(6, 10))])
    store.states(stage.key).mkdir(parents=True)
    assert not expired(plan, design.config, store, over=False)
    tidy(plan, design.config, store)
    assert [update for update, key in stage.exports.items() if store.has_weights(key)] == [3, 5]
    assert not store.states(stage.key).exists()


def test_work_that_needs_deleted_weights_is_refused(study):
    config, plan, store = study
    finish(plan, store)
    tidy(plan, keeping(config, "final"), store)
    check_weights_remain(plan, store)
    wider = lay_out(load_design("smoke", [*SETTINGS, "only=[skew,readout]"]), store.root)[1]
    assert mend(wider, store) == {}
    with pytest.raises(InputError, match=r"the weights of ppo-\w+-1, which have been deleted"):
        check_weights_remain(wider, store)


def test_cut_off_files_reopen_their_steps_and_no_others(study):
    _, plan, store = study
    trial = plan.trials[0]
    task, stage = trial.tasks[-1], trial.steps[-1]
    finish(plan, store)
    os.truncate(store.weights(task.weights.step) / "model.safetensors", 50)
    os.truncate(store.folder(task.steps[0].key) / "table", 50)
    assert mend(plan, store) == {
        task.steps[0].key: f"The step {task.steps[0].key} is damaged (table).",
        task.weights.step: f"The step {task.weights.step} is damaged (model/model.safetensors).",
    }
    assert {key for key in jobs(plan) if not store.done(key)} == {
        task.steps[0].key,
        task.weights.step,
        stage.key,
    }


def test_a_stage_under_way_starts_again_if_a_checkpoint_of_it_is_damaged(study):
    _, plan, store = study
    stage = plan.trials[0].steps[-1]
    finish(plan, store, but=[stage.key, stage.exports[3]])
    store.states(stage.key).mkdir(parents=True)
    os.truncate(store.weights(stage.exports[1]) / "model.safetensors", 50)
    assert list(mend(plan, store)) == [stage.exports[1]]
    assert not store.states(stage.key).exists()


def test_a_needed_checkpoint_whose_folder_is_gone_is_trained_again(study):
    _, plan, store = study
    task, stage = plan.trials[0].tasks[-2], plan.trials[0].steps[-1]
    finish(plan, store, but=[task.weights.step, task.steps[0].key])
    mend(plan, store)
    assert not store.done(stage.key)


def rest_on(store, key, base):
    """As an adapter does."""
    with store.writing(key):
        store.weights(key).mkdir()
        (store.weights(key) / "adapter_model.safetensors").write_bytes(bytes(10))
        link(store.weights(key), {"model.safetensors": store.weights(base) / "model.safetensors"})


@pytest.mark.parametrize("of_this_plan", [True, False])
def test_the_base_of_an_adapter_that_stays_is_kept(study, of_this_plan):
    config, plan, store = study
    task, sft = plan.trials[0].tasks[-1], plan.steps[0].key
    finish(plan, store, but=[task.steps[0].key] * of_this_plan)
    rest_on(store, key := task.weights.step if of_this_plan else "ppo-earlier", sft)
    tidy(plan, keeping(config, "none"), store)
    assert with_weights(store) == {key, sft}


def test_an_adapter_is_trained_again_with_its_base(study):
    _, plan, store = study
    key, sft = plan.trials[0].tasks[-1].weights.step, plan.steps[0].key
    finish(plan, store)
    rest_on(store, key, sft)
    (store.folder(sft) / "DONE").write_text("cut off")
    assert mend(plan, store).keys() == {key, sft}
