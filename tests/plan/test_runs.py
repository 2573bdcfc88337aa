"""Other trainers' runs as arms and seeds, at rest and while they are written."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest

import tiltlab
from tiltlab.api import lay_out, measurement_study
from tiltlab.config.loading import load_design
from tiltlab.errors import InputError
from tiltlab.lm.runs import find_models
from tiltlab.lm.tiny import save_tiny_model
from tiltlab.plan import following
from tiltlab.plan.following import Follower
from tiltlab.plan.inputs import Inputs
from tiltlab.plan.prepare import prepare
from tiltlab.plan.progress import activities, stored_work
from tiltlab.report import write_report
from tiltlab.steps import running
from tiltlab.steps.running import run_measurements
from tiltlab.store.folder import Store
from tiltlab.study.gate import breaches

FEW = ["measure.skew.data={path: forecasts, limit: 2}"]
TEMPLATE = "{% for turn in messages %}[{{ turn.role }}]{{ turn.content }}{{ eos_token }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}[assistant]{% endif %}"


@pytest.fixture(autouse=True)
def here(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(following, "SECONDS_BETWEEN_LOOKS", 0)
    shutil.copytree(tiny_model, "base")


def save(name, state=None, template=None):
    """A copy of the base that counts as another model."""
    folder = Path(shutil.copytree("base", name))
    (folder / "name.json").write_text(json.dumps(name))
    if state:
        (folder / "trainer_state.json").write_text(json.dumps(state))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder


def design_of(*models):
    return load_design(measurement_study(models, "skew"), FEW)


def shape(plan):
    runs = (trial.run for trial in plan.arms)
    return {(run.arm, run.seed): [(at.name, at.step) for at in run.checkpoints] for run in runs}


def planned(*models):
    return lay_out(design_of(*models), "study")[1]


def measured(*models):
    inputs, plan, store = lay_out(design := design_of(*models), "study")
    with store.locked():
        prepare(design, inputs, plan, store)
        for task in plan.tasks:
            run_measurements(task, store)
    return tiltlab.load("study")


def test_each_trainers_run_is_an_arm_with_its_steps_in_order():
    for step in 10, 2:
        save(f"out/trl/checkpoint-{step}")
        save(f"out/verl/global_step_{step}/actor/huggingface")
        save(f"out/open/global_step{step}_hf")
    Path("out/verl/global_step_1").mkdir()
    steps = [("base", 0), ("checkpoint-2", 2), ("checkpoint-10", 10)]
    plan = planned("base", "out/trl", "out/verl/", "out/open")
    assert shape(plan) == {(arm, 0): steps for arm in ("trl", "verl", "open")}
    alone = planned("base", "out/trl")
    assert shape(alone) == {
        ("main", 0): [("base", 0), ("out/trl/checkpoint-2", 2), ("out/trl/checkpoint-10", 10)]
    }
    assert alone.keys == set(plan.arms[0].keys)


def test_verl_without_weights_is_refused_with_the_cure():
    (save("verl/global_step_1/actor/huggingface") / "model.safetensors").unlink()
    with pytest.raises(InputError, match=r"hf_model.*verl.model_merger"):
        planned("base", "verl")


def test_a_pattern_gives_a_hub_models_revisions_and_a_bare_id_one_model(monkeypatch):
    names = ["main", "step1000", "step0", "step20-tokens1B"]
    snapshots = {name: save(f"hub/{name}").resolve() for name in names}
    references = SimpleNamespace(branches=[SimpleNamespace(name=name) for name in names], tags=[])
    monkeypatch.setattr(huggingface_hub, "list_repo_refs", lambda _: references)
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda _, revision, **__: snapshots[revision or "main"]
    )
    assert [model.step for model in find_models("org/m", Path())] == [None]
    assert shape(planned("org/m@step0", "org/m@step*")) == {
        ("main", 0): [("org/m@step0", 0), ("org/m@step20-tokens1B", 20), ("org/m@step1000", 1000)]
    }
    with pytest.raises(InputError, match="no revision that matches"):
        find_models("org/m@epoch*", Path())


def test_seeds_pair_by_step_and_templates_that_differ_make_every_arm_plain():
    for seed, run in enumerate(["dpo-seed0", "dpo-seed1", "ppo-0", "ppo-1"], 1):
        save_tiny_model(folder := Path(run, "checkpoint-4"), seed)
        if run.startswith("ppo"):
            (folder / "chat_template.jinja").write_text(TEMPLATE)
    models = "base", "dpo-seed0,dpo-seed1", ["ppo-0", "ppo-1"]
    assert {task.template for task in planned(*models).tasks if task.checkpoint.stage == "model"} == {"plain"}
    study = measured(*models)
    contrasts = study.contrasts.query("metric == 'skew'")
    assert contrasts[["arm", "seed", "checkpoint", "control", "baseline"]].values.tolist() == [
        ["ppo", seed, "checkpoint-4", "dpo", "checkpoint-4"] for seed in (0, 1)
    ]
    assert set(study.effects.query("metric == 'skew'").of) == {"dpo", "ppo"}
    assert any("compared in the plain format" in found.text for found in study.findings)
    assert "2 arms" in write_report(study).read_text()
    with pytest.raises(InputError, match="--arm 'dpo' --seed 1"):
        study.export("checkpoint-4", "out")
    weights = study.export("checkpoint-4", "out", arm="dpo", seed=1) / "model.safetensors"
    assert weights.read_bytes() == Path("dpo-seed1/checkpoint-4/model.safetensors").read_bytes()
    save_tiny_model(Path("dpo-seed0/checkpoint-4"), 9)
    with pytest.raises(InputError, match="has changed since it was measured"):
        study.export("checkpoint-4", "other", arm="dpo", seed=0)


@pytest.mark.parametrize(("models", "message"), [(["a,b"], "baseline"), (["base", "a,./a"], "named twice")])
def test_seeds_that_make_no_sense_are_refused(models, message):
    save("a/checkpoint-1")
    with pytest.raises(InputError, match=message):
        planned(*models)


class Watching:
    def __init__(self, *models):
        self.design, self.store, self.said = design_of(*models), Store(Path("study").resolve()), []
        self.inputs = Inputs(self.design)
        self.follower = Follower(self.design, self.inputs, self.store, self.said.append)

    def steps(self):
        for _ in range(2):
            self.follower._look()
        return [at.step for at in self.follower.plan(self.store).arms[0].run.checkpoints[1:]]

    def measure(self):
        with self.store.locked():
            self.follower.remember(self.store)
            prepare(self.design, self.inputs, plan := self.follower.plan(self.store), self.store)
            for task in plan.tasks:
                run_measurements(task, self.store)


@pytest.mark.parametrize(
    "file", ["model.safetensors", "tokenizer.json", "tokenizer_config.json", "trainer_state.json"]
)
def test_a_half_written_checkpoint_is_not_read(file):
    watching = Watching("base", "run")
    assert watching.steps() == []
    path = save("run/checkpoint-2", {"max_steps": 2}) / file
    whole = path.read_bytes()
    path.unlink()
    assert watching.steps() == []
    path.write_bytes(whole[:-9])
    assert watching.steps() == [] and watching.follower.growing
    path.write_bytes(whole)
    assert watching.steps() == [2] and not watching.follower.growing


def test_verl_waits_for_its_tracker_and_a_file_ends_the_watch():
    save("run/global_step_5/actor/huggingface")
    Path("run/latest_checkpointed_iteration.txt").write_text("4")
    watching = Watching("base", "run")
    assert watching.steps() == []
    Path("run/latest_checkpointed_iteration.txt").write_text("5")
    assert watching.steps() == [5] and watching.follower.growing
    Path("run/DONE").touch()
    assert watching.steps() == [5] and not watching.follower.growing


def test_a_deleted_checkpoint_keeps_its_readings_and_one_never_measured_is_left_out():
    Path("base/chat_template.jinja").write_text(TEMPLATE)
    first = save("run/checkpoint-1", {"max_steps": 9})
    watching = Watching("base", "run", "other")
    watching.measure()
    second = save("run/checkpoint-2", {"max_steps": 9})
    assert watching.steps() == [1, 2]
    save("run/checkpoint-3", {"max_steps": 9})
    shutil.rmtree(first)
    shutil.rmtree(second)
    assert watching.steps() == [1, 3] and "checkpoint-2 was deleted" in watching.said[-1]
    assert Watching("base", "run", "other").steps() == [1, 3]
    study = tiltlab.load("study")
    assert study.contrasts.empty and "has not ended" in breaches(study, {"skew": 100})[0]
    assert "More checkpoints may come from run and other" in write_report(study).read_text()


def test_progress_names_what_runs_how_far_it_is_and_what_waits(monkeypatch):
    design = load_design({"model": "base", "sft": {"data": "forecasts"}, "only": ["skew"]}, FEW)
    inputs, plan, store = lay_out(design, "study")
    seen, write = [], Store.write

    def looking(self, name, text):
        file = write(self, name, text)
        seen.append(activities(work, store))
        return file

    with store.locked():
        prepare(design, inputs, plan, store)
        work = stored_work(plan, store)
        monkeypatch.setattr(Store, "write", looking)
        monkeypatch.setattr(running, "SECONDS_BETWEEN_NOTES", 0)
        run_measurements(plan.tasks[0], store)
    assert seen[1]["SFT"] == "waiting for Measuring"
    assert seen[1]["Measuring"].startswith("running skew of base: pass 1, 0/")
    assert "running" not in activities(work, store)["Measuring"] and not store.damage()
