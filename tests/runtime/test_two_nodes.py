"""One study on two nodes, under ZeRO 3, with room for one trial of three. It is in S3 if there is a server.

W&B is down throughout. A measurement is killed, then a node with its training worker, and one arm diverges.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import tiltlab
from tiltlab.api import store_at

KEY = "0123456789abcdef" * 2 + "76543210"
SETTINGS = {
    # The first two compute the same thing under different keys, and only one of them meets the kills.
    "arms": {"one": {}, "twin": {"reward.trainer.weight_decay": 0.0}, "wild": {"reward.learning_rate": 1e30}},
    "sft.steps": 2,
    "feedback": {"data": "pairs.csv"},
    "reward": {"steps": 3, "batch_size": 4},
    "align.updates": 6,
    "align.measure_every": 2,
    "align.batch_size": 4,
    "only": ["skew", "behaviour"],
    "resources": {"workers": 2, "zero_stage": 3, "keep": "final"},
    "wandb.mode": "online",
}


@pytest.fixture(scope="module")
def study(request, tmp_path_factory):
    home = tmp_path_factory.mktemp("nodes")
    (home / "pairs.csv").write_text("prompt,chosen,rejected\n" + "".join(f"Q{n},a,b\n" for n in range(9)))
    s3 = request.getfixturevalue("s3_server") if shutil.which("weed") else {}
    out = "s3://studies/two-nodes" if s3 else str(home / "out")
    with pytest.MonkeyPatch.context() as patch, socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        for name, value in (s3 | {"XDG_CACHE_HOME": str(home / "elsewhere")}).items():
            patch.setenv(name, value)
        wandb = {"WANDB_BASE_URL": f"http://127.0.0.1:{silent.getsockname()[1]}", "WANDB_API_KEY": KEY}
        subprocess.run(
            [sys.executable, Path(__file__).with_name("two_nodes.py"), out, json.dumps(SETTINGS)],
            cwd=home,
            env=os.environ | wandb | {"HOME": str(home), "XDG_CACHE_HOME": str(home / "cache")},
            check=True,
            timeout=1200,
        )
        seen = json.loads((home / "seen.json").read_text())
        secrets = [KEY, *filter(None, [s3.get("AWS_SECRET_ACCESS_KEY")])]
        yield SimpleNamespace(**seen, home=home, store=store_at(out), read=tiltlab.load(out), secrets=secrets)


def test_both_nodes_train_and_measure_and_are_free_at_the_end(study):
    assert (study.training_nodes, study.free) == (2, 2)
    assert study.measuring_nodes >= 2


def test_storage_that_a_node_cannot_see_is_refused_first(study):
    assert study.unshared == (
        "The node at 127.0.0.1 does not see unshared. Put --out on shared storage, or in S3."
    )
    assert not (study.home / "unshared").exists()


def test_the_kills_change_no_reading(study):
    assert sorted(study.kills) == ["measurement", "node"]
    assert len(list(study.home.glob("**/ray/train-*"))) >= 2
    one, twin = (
        study.read.readings.query("arm == @arm").drop(columns="arm").reset_index(drop=True)
        for arm in ("one", "twin")
    )
    assert one.query("metric == 'skew' and slice == ''").value.nunique() == 5
    assert one.equals(twin)


def test_training_goes_on_from_its_last_state(study):
    """A first update that was done again would have taken another time."""
    assert any(
        str(study.first_update["step_time"]) in file.read_text()
        for file in study.store.root.glob("steps/ppo-*/history.jsonl")
    )


def test_the_diverged_arm_alone_fails(study):
    assert "(wild, seed 0): Diverged at" in study.error
    assert set(study.read.failures.arm) == {"wild"}
    assert (study.store.root / "report.html").exists()


def test_only_final_weights_are_kept(study):
    [*_, stage] = study.read.manifest.runs[0].stages
    assert [update for update in range(9) if study.store.has_weights(f"{stage.key}-{update}")] == [6]
    assert not list(study.home.glob("cache/tiltlab/*/worker/steps/ppo-*"))


def test_wandb_runs_wait_offline_and_no_file_holds_a_secret(study):
    assert len(list(study.store.root.glob("wandb/**/offline-run-*/*.wandb"))) >= 2
    for file in filter(Path.is_file, study.home.rglob("*")):
        assert not [secret for secret in study.secrets if secret.encode() in file.read_bytes()], file
