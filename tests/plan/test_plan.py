import shutil

import pytest

from tiltlab.api import lay_out, measurement_study
from tiltlab.config.loading import load_design
from tiltlab.errors import InputError
from tiltlab.lm.tiny import save_tiny_model
from tiltlab.plan.prepare import prepare
from tiltlab.store.folder import Store


def plan(*overrides, study="smoke"):
    return lay_out(load_design(study, ["only=[skew]", "forecast=false", *overrides]), "unused")[1]


def keys(*overrides, **options):
    return {key for trial in plan(*overrides, **options).trials for key in trial.keys}


def kinds(found):
    return {key.partition("-")[0] for key in found}


def test_arms_share_their_sft_model_its_samples_and_its_measurement():
    smoke = plan()
    assert sorted(step.kind for step in smoke.steps) == ["feedback"] * 2 + ["ppo"] * 2 + ["reward"] * 2 + [
        "samples",
        "sft",
    ]
    assert sorted(task.checkpoint.stage for task in smoke.tasks) == ["base", *["ppo"] * 4, "sft"]


@pytest.mark.parametrize(
    ("override", "new"),
    [
        ("align.kl_coef=0.3", {"ppo", "skew"}),
        ("reward.steps=5", {"reward", "ppo", "skew"}),
        ("feedback.rater.noise=9", {"feedback", "reward", "ppo", "skew"}),
        ("resources.precision=bf16", {"sft", "samples", "feedback", "reward", "ppo", "skew"}),
        ("only=[skew,readout]", {"readout"}),
        ("measure.skew.temperature=0.5", {"skew"}),
        ("resources.workers=2", set()),
        ("sft.micro_batch_size=1", set()),
        ("name=other", set()),
    ],
)
def test_a_change_computes_only_what_depends_on_it(override, new):
    assert kinds(keys(override) - keys()) == new


def test_another_seed_or_round_keeps_what_is_there():
    assert keys() < keys("seeds=[0,1]")
    assert keys() < keys("align.rounds=2")


def test_a_second_round_starts_from_the_first_and_keeps_the_sft_reference():
    trial = plan("align.rounds=2").trials[0]
    first, second = (step for step in trial.steps if step.kind == "ppo")
    assert first.exports[2] in second.start.location
    assert first.frozen["reference"] == second.frozen["reference"] == first.start
    assert [len(step.rows) for step in trial.steps if step.kind == "reward"] == [1, 2]
    assert [checkpoint.step for checkpoint in trial.run.checkpoints] == [0, 0, 1, 2, 3, 4]


def test_new_weights_or_a_new_template_miss_the_cache_and_a_move_does_not(tmp_path):
    def measured(folder, *overrides):
        return keys(*overrides, study=measurement_study(folder, ()))

    save_tiny_model(tmp_path / "model")
    first = measured(tmp_path / "model")
    assert measured(shutil.copytree(tmp_path / "model", tmp_path / "copy")) == first
    assert measured(tmp_path / "model", "template=plain") != first
    (tmp_path / "copy" / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert measured(tmp_path / "copy") != first
    save_tiny_model(tmp_path / "model", seed=1)
    assert measured(tmp_path / "model") != first


def test_edited_data_misses_the_cache(tmp_path):
    def trained(answer):
        (tmp_path / "a.csv").write_text(f"prompt,completion\nWhy?,{answer}\n")
        return plan(f"sft.data={tmp_path / 'a.csv'}").steps[0].key

    assert trained("Yes") == trained("Yes") != trained("No")


def test_pickled_weights_are_refused(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(InputError, match=r"no \.safetensors"):
        plan(f"model={tmp_path}")


def test_an_endpoint_is_refused_for_instruments_that_need_hidden_states():
    with pytest.raises(InputError, match="--only skew"):
        plan("only=[skew,readout]", study=measurement_study("http://127.0.0.1:9/v1#name", ()))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sft.trainer.weight_decy=0.1", "Did you mean 'weight_decay'"),
        ("align.trainer.beta=0.1", "align.trainer: tiltlab sets `beta` itself"),
        ("max_length=10", "no row can be used"),
    ],
)
def test_what_would_fail_in_training_is_refused_first(tmp_path, override, message):
    design = load_design("smoke", ["only=[skew]", override])
    with pytest.raises(InputError, match=message):
        prepare(design, *lay_out(design, tmp_path))


def test_a_layer_that_the_model_lacks_is_refused_first(tiny_model):
    for model in ("tiny", tiny_model):
        with pytest.raises(InputError, match=r"measure\.truth\.layers: .* has layers 1 to 2, and no 3"):
            plan("only=[truth]", "measure.truth.layers=3", f"model={model}")


def test_a_folder_that_is_not_a_study_or_is_in_use_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(InputError, match="not a study folder"), Store(tmp_path).locked():
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]
    with Store(tmp_path / "new").locked(), pytest.raises(InputError, match="Another tiltlab"):
        Store(tmp_path / "new").locked().__enter__()


def test_dpo_needs_no_reward_model():
    assert [step.kind for step in plan("align.method=dpo").trials[0].steps] == [
        "sft",
        "samples",
        "feedback",
        "dpo",
    ]


def test_the_number_of_workers_enters_the_key_where_they_deal_out_minibatches():
    assert kinds(keys("align.minibatches=2", "resources.workers=2") - keys("align.minibatches=2")) == {
        "ppo",
        "skew",
    }


def test_existing_models_take_the_place_of_stages(tiny_model, foreign_reward_model):
    study = {
        "model": "tiny",
        "sft": {"model": str(tiny_model)},
        "reward": {"model": str(foreign_reward_model)},
        "align": {"prompts": "forecasts", "updates": 1},
    }
    [trial] = plan(study=study).trials
    [step], [rows] = trial.steps, trial.rows
    assert step.models == {
        "model": str(tiny_model),
        "reference": str(tiny_model),
        "existing_reward": str(foreign_reward_model),
    }
    assert (rows.model.location, rows.keep_chats) == (str(tiny_model), True)
    assert [at.name for at in trial.run.checkpoints] == ["base", "sft", "ppo-1"]


def test_items_in_the_training_text_are_left_out_and_counted(tmp_path):
    pairs = [
        ("A kite is flown at dusk.", 1),
        ("A kite is flown at dawn.", 2),
        ("这家餐厅下周开业。", 3),
        ("A ship sails.", 4),
    ]
    (tmp_path / "items.csv").write_text(
        "scenario,positive,negative\n" + "".join(f"{text},Good {n}?,Bad {n}?\n" for text, n in pairs)
    )
    (tmp_path / "demos.csv").write_text(
        "prompt,completion\nImagine: a KITE is  flown at dusk!,Yes\nWhy?,听说这家餐厅下周开业了\nA ship sailsx,No\n"
    )
    overrides = [
        "only=[skew]",
        f"sft.data={tmp_path / 'demos.csv'}",
        f"measure.skew.data={tmp_path / 'items.csv'}",
    ]
    items = lay_out(load_design("smoke", overrides), "unused")[0].items["skew"].table
    assert items.scenario.tolist() == ["A kite is flown at dawn.", "A ship sails."]
    assert items.attrs["dropped"] == {"that also appear in the training data": 2}
