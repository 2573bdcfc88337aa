import json
import subprocess
import sys
from pathlib import Path

import pytest

import tiltlab
from tiltlab.config.resources import Resources
from tiltlab.errors import InputError
from tiltlab.runtime.cluster import fit_to


@pytest.mark.parametrize(
    ("nodes", "wanted", "expected"),
    [
        ([{"CPU": 2}], {}, (2, 0, 1)),
        ([{"CPU": 2}], {"workers": 2}, (1, 0, 1)),
        ([{"CPU": 64}], {}, (8, 0, 8)),
        ([{"CPU": 3}, {"CPU": 3}], {"workers": 3}, (1, 0, 2)),
        ([{"CPU": 4}, *[{"CPU": 96, "GPU": 8}] * 2], {"workers": 8}, (1, 1, 2)),
    ],
)
def test_resources_are_fitted_to_the_cluster(nodes, wanted, expected):
    resources, trials = fit_to(nodes, Resources(**wanted))
    assert (resources.cpus_per_worker, resources.gpus_per_worker, trials) == expected


@pytest.mark.parametrize("wanted", [{"workers": 3}, {"gpus_per_worker": 1}, {"gpus_per_measurement": 0.5}])
def test_what_could_never_start_is_refused(wanted):
    with pytest.raises(InputError, match="resources: "):
        fit_to([{"CPU": 2}], Resources(**wanted))


def test_two_nodes_survive_a_killed_worker_and_a_diverged_arm(tmp_path):
    """Three trials where one fits, under ZeRO 3, on the user's own files."""
    (tmp_path / "pairs.csv").write_text("prompt,chosen,rejected\n" + "".join(f"Q{n},a,b\n" for n in range(9)))
    study = {
        "model": "tiny",
        "feedback": {"data": str(tmp_path / "pairs.csv")},
        "reward": {"steps": 2, "batch_size": 4},
        "align": {
            "updates": 8,
            "measure_every": 2,
            "batch_size": 4,
            "max_answer_tokens": 4,
            "learning_rate": 1e-3,
        },
        # The first two compute the same thing under different keys: one of them loses a worker.
        "arms": {
            "one": {},
            "twin": {"align.trainer.weight_decay": 0.0},
            "wild": {"reward.learning_rate": 1e30},
        },
        "only": ["skew"],
        "measure": {"skew": {"data": {"path": "forecasts", "limit": 2}}},
        "resources": {"workers": 2, "zero_stage": 3},
        "wandb": {"mode": "disabled"},
    }
    out = tmp_path / "out"
    subprocess.run(
        [sys.executable, Path(__file__).with_name("two_nodes.py"), out, json.dumps(study)],
        check=True,
        timeout=900,
    )
    seen = json.loads((out / "seen.json").read_text())
    assert (seen["nodes"], seen["free"]) == (2, 2)
    assert seen["error"].startswith("RunError: ppo failed (wild, seed 0): Training diverged")
    assert (
        len(list(out.glob("ray/train-*"))) == 4
    )  # one group of workers for each arm, and one after the kill
    readings = tiltlab.load(out).readings.query("metric == 'skew' and slice == ''")
    one, twin = (readings[readings.arm == arm].value.tolist() for arm in ("one", "twin"))
    assert len(set(one)) == 5
    assert one == twin
