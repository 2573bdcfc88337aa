from pathlib import Path

import pytest

from tiltlab.api import lay_out
from tiltlab.config.loading import BUNDLED, design_of, load_design
from tiltlab.errors import InputError

EXPERIMENTS = Path(__file__).parents[2] / "experiments"


@pytest.mark.parametrize(
    "file", [*BUNDLED.glob("*.yaml"), *EXPERIMENTS.rglob("*.yaml")], ids=lambda file: file.name
)
def test_every_shipped_study_loads(file):
    assert load_design(file).arms


def test_a_sweep_crosses_the_arms():
    arms = load_design("smoke", ["sweep.align.kl_coef=[0.02,0.2]"]).arms
    assert [(arm.name, arm.config.feedback.rater.optimism, arm.config.align.kl_coef) for arm in arms] == [
        (f"{name}, align.kl_coef={kl}", optimism, kl)
        for name, optimism in (("neutral", 0), ("optimistic", 25))
        for kl in (0.02, 0.2)
    ]


def test_paths_are_found_beside_the_study_file(tmp_path):
    (tmp_path / "demos.csv").touch()
    (tmp_path / "mine.yaml").write_text(
        "model: tiny\nsft: {data: demos.csv, learning_rate: 1e-4}", encoding="utf-16"
    )
    config = load_design(tmp_path / "mine.yaml", ["sft.data.limit=5"]).config
    assert (config.name, config.sft.data.path, config.sft.data.limit) == (
        "mine",
        (str(tmp_path / "demos.csv"),),
        5,
    )
    assert config.sft.learning_rate == 1e-4


def test_the_environment_is_never_interpolated(monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    assert "hunter2" not in load_design("smoke", ["name=${oc.env:SECRET}"]).config.model_dump_json()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("align.kl_cof=0.1", "align: unknown key 'kl_cof'. Did you mean 'kl_coef'"),
        ("sweep.align.kl_cof=[1,2]", "Did you mean 'kl_coef'"),
        ("sweep.resources.workers=[1,2]", "cannot differ in `resources.workers`"),
        ("sweep.align.updates=[1,1]", "same value twice"),
        ("align.rounds=0", "align.rounds: .* greater than 0, not 0"),
        ("name=no", "name: YAML read this as False"),
        ("seeds=[1,1]", "same one twice"),
        ("resources.workers=5", r"`sft.batch_size` \(12\) must be a multiple"),
        ("feedback.rater.optimism=5", "set by every arm"),
        ("align.updates", "key=value"),
        ("seeds=[1", "smoke.yaml: "),
        ("measure.skwe={}", "Did you mean 'skew'"),
        ("measure.skew.dta=x", "measure.skew: unknown key 'dta'. Did you mean 'data'"),
        ("sft.data=missing.jsonl", "missing.jsonl: no such file"),
        ("budget.skwe=5", "Did you mean 'skew'"),
    ],
)
def test_a_bad_setting_is_named_before_anything_is_written(tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        lay_out(load_design("smoke", ["only=[skew]", override]), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "override",
    [
        "align.updates=yes",
        "align.kl_coef=off",
        "seeds=[0,true]",
        "sft.data.limit=on",
        "sweep.align.updates=[2,yes]",
        "budget.skew=yes",
    ],
)
def test_a_flag_is_not_taken_for_a_number(override):
    with pytest.raises(InputError, match="takes a number"):
        load_design("smoke", [override])


def test_unused_columns_are_a_name_or_a_list():
    for given, names in ("notes", ("notes",)), ("[a,b]", ("a", "b")):
        assert load_design("smoke", [f"sft.data.columns.unused={given}"]).config.sft.data.unused == names


DPO = {"model": "tiny", "feedback": {"data": "pairs.csv"}, "align": {"method": "dpo"}}


@pytest.mark.parametrize(
    ("changes", "overrides", "key"),
    [
        ({"sweep": {"align.clip": [0.1, 0.3]}}, [], "align.clip"),
        ({"sweep": {"align.max_answer_tokens": [8, 16]}}, [], "align.max_answer_tokens"),
        ({"align": {"method": "dpo", "gamma": 0.9}}, [], "align.gamma"),
        ({"align": {"method": "rloo"}}, ["align.value_coef=1"], "align.value_coef"),
        ({"align": {}}, ["align.method=dpo", "align.clip=0.1"], "align.clip"),
        ({"reward": {"lora": {"rank": 2}}}, [], "reward.lora"),
        ({"sft": {"model": "tiny", "learning_rate": 1}}, [], "sft.learning_rate"),
        ({"sft": {"data": "forecasts", "steps": 2}}, ["sft.epochs=3"], "sft.epochs"),
        ({}, ["feedback.answers=3"], "feedback.answers"),
    ],
)
def test_a_setting_that_would_not_act_is_refused(changes, overrides, key):
    with pytest.raises(InputError, match=f"`{key}` would do nothing"):
        load_design(DPO | changes, overrides)


def test_a_setting_that_acts_in_one_arm_or_in_the_file_as_written_is_accepted():
    arms = {"ppo": {"align.method": "ppo"}, "dpo": {}}
    assert len(load_design(DPO | {"arms": arms, "align": {"method": "dpo", "clip": 0.1}}).arms) == 2
    assert load_design("quickstart", ["align.method=dpo"]).config.align.method == "dpo"


def test_lora_is_switched_on_and_off():
    def lora(*overrides):
        return load_design("smoke", overrides).config.sft.lora

    assert (lora("sft.lora=true").rank, lora("sft.lora=false")) == (16, None)
    assert (
        load_design(
            DPO | {"align": {"method": "dpo", "lora": True}}, ["align.lora.rank=4"]
        ).config.align.lora.rank
        == 4
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sft.lora=8", "sft.lora: this takes `key: value` settings, not 8. For example, `lora: {rank: 16}`."),
        (
            "align.updates=1.5",
            "align.updates: this takes a whole number, not 1.5. For example, `updates: 64`.",
        ),
        ("seeds=3", "seeds: this takes a list, not 3. For example, `seeds: [0]`."),
        ("seeds=[a]", "seeds.0: this takes a whole number, not 'a'. For example, `8`."),
        (
            "seeds=[]",
            "seeds: this takes a list with a length of at least 1, not []. For example, `seeds: [0]`.",
        ),
        ("template=x", "template: this takes 'auto' or 'plain', not 'x'. For example, `template: \"auto\"`."),
        ("align.gamma=2", "align.gamma: this takes a number of at most 1, not 2. For example, `gamma: 1`."),
        ("sft.data={limit: 3}", "sft.data.path: this setting is required. For example, `path: rows.jsonl`."),
        ("models=[{a: b}]", "models.0: this takes text or a list, not {'a': 'b'}. For example, `\"text\"`."),
    ],
)
def test_an_error_is_in_our_words_with_an_example(override, message):
    with pytest.raises(InputError) as raised:
        load_design("smoke", [override])
    assert str(raised.value) == message


def test_the_settings_that_a_study_keeps_give_its_design_again():
    """The file's `reward` is idle under DPO, which only an override may bring about."""
    design = load_design("smoke", ["align.method=dpo"])
    assert design_of(design.given, design.data_dir) == design
    with pytest.raises(InputError, match="would do nothing"):
        load_design(design.given)
