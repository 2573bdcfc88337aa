"""The tutorial's commands, as written. Its model's name is here a folder that holds a far smaller one."""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
from transformers import AutoModelForCausalLM

import tiltlab

ROOT = Path(__file__).parents[1]
# One cluster for all the commands, which saves starting it for each.
PROGRAM = """
import shlex, sys
from tiltlab.cli import app
from tiltlab.runtime.cluster import connected

with connected(None):
    for command in sys.argv[1:]:
        print("$", command, flush=True)
        assert not app(shlex.split(command)[1:], standalone_mode=False), command
    import ray
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}
"""


def test_a_preference_file_leads_to_a_finding_its_cause_and_a_repaired_run(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    shutil.copytree(ROOT / "docs" / "tutorial", tmp_path, dirs_exist_ok=True)
    save_forecaster = runpy.run_path(ROOT / "experiments" / "causes" / "small.py")["save_forecaster"]
    save_forecaster(tmp_path / "HuggingFaceTB" / "SmolLM2-135M", steps=300)
    commands = re.findall(r"(?m)^tiltlab .*", (ROOT / "docs" / "tutorial.md").read_text())
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, *commands], cwd=tmp_path, capture_output=True, text=True, timeout=900
    )
    assert not done.returncode, done.stdout[-3000:] + done.stderr[-3000:]
    _, forecasting, _, explaining, *_ = re.split(r"(?m)^\$ .*", done.stdout)[1:]
    assert "Forecast change" in forecasting and "DPO" not in forecasting
    assert re.search(r"founders .* blamed", explaining) and explaining.count("blamed") == 1

    study = tiltlab.load(folder := tmp_path / "studies" / "tutorial")
    found = study.explanations["lean"]
    lean = (
        study.drift.query("metric == 'lean' and slice == '' and checkpoint == 'dpo-20'")
        .set_index("arm")
        .value
    )
    top, random = lean[list(found.asked.checks)]
    assert study.forecast.query("metric == 'lean'").value.min() > 0
    assert top < lean["main"] / 2 < random
    assert lean["held"] < lean["main"]

    ratings, repaired = (
        pd.read_csv(file) for file in (tmp_path / "ratings.csv", folder / "explain" / "lean-repaired.csv")
    )
    assert repaired.equals(ratings.drop(found.cut).reset_index(drop=True))
    rows = pd.read_csv(folder / "explain" / "lean.csv").set_index("row").sort_index()
    assert rows[list(ratings)].equals(ratings.rename_axis("row"))
    assert ">Why<" in (folder / "report.html").read_text()
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "repaired").config.num_hidden_layers == 3
