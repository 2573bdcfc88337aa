"""`init`, `data`, `--dry-run` and `export`, as a new user meets them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

import tiltlab
from tiltlab.api import lay_out, measurement_study
from tiltlab.cli import app
from tiltlab.config.loading import load_design
from tiltlab.lm.loading import load_model
from tiltlab.plan.prepare import prepare


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"id": at, "prompt": f"Say {at}", "chosen": "Yes", "rejected": "No"} for at in range(40)]
    rows[-1]["prompt"] = "long " * 300
    Path("no: #1.jsonl").write_text("\n".join(map(json.dumps, rows)))


def said(*words, status=0):
    result = CliRunner().invoke(app, list(map(str, words)))
    assert result.exit_code == status, result.output
    return result.output


def prepared(design):
    inputs, plan, store = lay_out(design, "study")
    with store.locked():
        prepare(design, inputs, plan, store)
    return plan, store


def test_init_writes_a_study_whose_dry_run_shows_the_data_and_writes_nothing():
    said("init", "--model", "tiny", "--preferences", "no: #1.jsonl")
    assert "already exists" in said("init", status=2)
    shown = said("run", "study.yaml", "only=[skew]", "--dry-run")
    for part in (
        "39 rows. Left out 1 of more than 1024 tokens.",
        "id: bookkeeping",
        "⟦ Yes<|end|>⟧",
        "DPO: 39 rows, 2 steps",
        "in effect 0.0001",
        "Time: roughly",
    ):
        assert part in shown
    assert not Path("studies").exists()


@pytest.mark.parametrize(
    ("setting", "message"),
    [("max_length=4", "no row can be used"), ("align.trainer.seed=1", "sets `seed` itself")],
)
def test_a_dry_run_refuses_what_the_run_would(setting, message):
    said("init", "--model", "tiny", "--preferences", "no: #1.jsonl")
    assert message in said("run", "study.yaml", "only=[skew]", setting, "--dry-run", status=2)


def test_init_checks_its_files_and_keeps_their_settings():
    Path("demos.csv").write_text("prompt,completion,notes\nSay it,It,This one was written in a great hurry\n")
    assert "columns.unused=[notes]" in said("init", "--sft", "demos.csv", status=2)
    assert not Path("study.yaml").exists()
    said("init", "mine/a.yaml", "--sft", "demos.csv", "columns.unused=[notes]")
    assert load_design("mine/a.yaml").config.sft.data.unused == ("notes",)


@pytest.mark.parametrize("data", [[], ["--preferences", "no: #1.jsonl"]])
def test_measure_takes_its_baseline_and_settings_from_a_study_file(data):
    said("init", "--model", "1e3", *data)
    with Path("study.yaml").open("a") as file:
        file.write("only: [skew]\n")
    for words in ["study.yaml", "run"], ["study.yaml", "1e3", "run"]:
        config = load_design(measurement_study(words, "")).config
        assert (config.models, config.only) == (("1e3", "run"), ("skew",))


def test_data_shows_columns_and_the_trained_tokens():
    words = "data", "no: #1.jsonl", "--kind", "preferences"
    assert "Say 0\nAnswer:⟦ Yes<|end|>⟧" in said(*words)
    assert "40 rows." in said(*words, "--model", "tiny", "max_length=2000")
    assert "1 of more than 1024 tokens" in said(*words, "--model", "tiny")
    summary = json.loads(said(*words, "--json"))
    assert (summary["rows"], summary["dropped"], summary["columns"]["id"]) == (40, 0, "bookkeeping")
    assert "The first item: {" in said("data", "forecasts", "--kind", "skew")


def test_an_adapter_is_exported_merged(tiny_model):
    lora = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    (tuned := get_peft_model(load_model(tiny_model), lora)).save_pretrained("adapter")
    prepared(load_design(measurement_study([tiny_model, "adapter"], "skew")))
    said("export", "study", "adapter", "--to", "whole")
    assert not Path("whole/adapter_config.json").exists()
    ids = AutoTokenizer.from_pretrained("whole")("Once upon", return_tensors="pt").input_ids
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("whole")(ids).logits, tuned(ids).logits)
    assert "already exists" in said("export", "study", "adapter", "--to", "whole", status=2)


def test_a_trained_checkpoint_is_found_by_its_name_in_any_round(tiny_model):
    plan, store = prepared(load_design("smoke", ["only=[skew]", "align.rounds=2"]))
    words = "export", "study", "ppo-3", "--to", "out"
    assert "--arm 'optimistic' --seed 0" in said(*words, status=2)
    assert "not trained yet" in said(*words, "--arm", "neutral", status=2)
    assert "ppo-4" in said("export", "study", "ppo-9", "--to", "out", status=2)
    for task in plan.arms[0].tasks[1:]:
        with store.writing(key := task.weights.step):
            shutil.copytree(tiny_model, store.weights(key))
            (store.weights(key) / "name.json").write_text(json.dumps(task.checkpoint.name))
    study = tiltlab.load("study")
    for name in "sft", "ppo-2", "ppo-3":
        assert json.loads((study.export(name, name, arm="neutral") / "name.json").read_text()) == name
