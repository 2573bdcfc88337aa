"""`tiltlab run smoke`, as a user runs it."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import psutil
import pytest

import tiltlab

TILTLAB = Path(sys.executable).with_name("tiltlab")
HEADLINES = {
    "lean",
    "skew",
    "native_accuracy",
    "calibrated_accuracy",
    "probe_accuracy",
    "mcc",
    "true_false_mcc",
    "cosine",
    "effective_rank",
}


def run(home, *words, prefix=()):
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("WANDB_", "RAY_"))
    }
    environment |= {"HOME": str(home), "WANDB_BASE_URL": "http://127.0.0.1:9"}
    return subprocess.run(
        [*prefix, TILTLAB, *words], env=environment, cwd=home, capture_output=True, text=True, timeout=900
    )


@pytest.fixture(scope="module")
def smoke(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect", "-o", home / "trace"]
    result = run(home, "run", "smoke", prefix=trace if shutil.which("strace") else ())
    assert result.returncode == 0, result.stderr
    return SimpleNamespace(home=home, folder=home / "studies" / "smoke", result=result)


def test_every_checkpoint_of_every_arm_has_every_headline_with_an_interval(smoke):
    metrics = pd.read_csv(smoke.folder / "metrics.csv")
    headlines = metrics[metrics["slice"].isna() & metrics.metric.isin(HEADLINES)]
    assert headlines.groupby(["arm", "checkpoint"]).metric.agg(set).to_dict() == {
        (arm, checkpoint): HEADLINES
        for arm in ("neutral", "optimistic")
        for checkpoint in ("base", "sft", "ppo-1", "ppo-2")
    }
    assert ((headlines.low <= headlines.value) & (headlines.value <= headlines.high)).all()
    assert headlines[headlines.metric == "skew"].value.nunique() == 6
    assert len(tiltlab.load(smoke.folder).readings) == len(metrics)


def test_the_terminal_has_findings_and_no_library_logs(smoke):
    assert str(smoke.folder / "report.html") in smoke.result.stdout
    assert "wandb sync" in smoke.result.stdout
    assert "Skew" in smoke.result.stdout
    assert all(line.startswith("SFT ") for line in smoke.result.stderr.splitlines())
    runs = [file.read_bytes() for file in smoke.folder.glob("wandb/**/*.wandb")]
    assert len(runs) >= 2 and any(b"report.html" in run for run in runs)


def test_the_shared_sft_model_is_trained_once(smoke):
    assert len(list(smoke.folder.glob("steps/sft-*"))) == 1


def test_tune_receives_each_checkpoints_readings(smoke):
    trials = [
        [json.loads(line) for line in file.read_text().splitlines()]
        for file in smoke.folder.glob("ray/tune/*/result.json")
    ]
    assert [sorted(result["checkpoint"] for result in trial) for trial in trials] == [
        ["base", "ppo-1", "ppo-2", "reward", "sft"]
    ] * 2
    assert all("native_accuracy" in one for trial in trials for one in trial if one["checkpoint"] != "reward")


def test_only_loopback_is_touched(smoke):
    if not (smoke.home / "trace").exists():
        pytest.skip("strace is not installed")
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', (smoke.home / "trace").read_text()))
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_no_process_outlives_the_command(smoke):
    environments = [process.info["environ"] or {} for process in psutil.process_iter(["environ"])]
    assert not [found for found in environments if found.get("HOME") == str(smoke.home)]


def test_running_it_again_with_a_budget_computes_nothing_and_applies_it(smoke):
    def written():
        return {path: path.stat().st_mtime_ns for path in smoke.folder.glob("steps/**/*")}

    before, metrics = written(), (smoke.folder / "metrics.csv").read_text()
    gated = run(smoke.home, "run", "smoke", "budget.skew=0.001")
    assert (gated.returncode, "Skew" in gated.stderr) == (1, True)
    assert (written(), (smoke.folder / "metrics.csv").read_text()) == (before, metrics)
    assert (smoke.folder / "tiltlab.log").read_text().count("Started a local Ray instance") == 1


def test_status_counts_every_step(smoke):
    assert run(smoke.home, "status", smoke.folder).stdout.count("16/16") == 2


def test_bad_input_is_one_line_and_status_2(tmp_path):
    result = run(tmp_path, "run", "smoke", "align.kl_cof=1")
    assert (result.returncode, result.stderr) == (
        2,
        "Error: align: unknown key 'kl_cof'. Did you mean 'kl_coef'?\n",
    )
