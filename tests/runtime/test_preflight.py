import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from tiltlab.cli import app
from tiltlab.config.resources import Resources
from tiltlab.errors import InputError, RunError
from tiltlab.plan.estimates import Estimate
from tiltlab.runtime import watch
from tiltlab.runtime.cluster import fit_to
from tiltlab.runtime.preflight import check_gpus, jobs_at_once, node_problems
from tiltlab.store.folder import Store


def test_a_node_tells_each_thing_that_it_lacks(tmp_path):
    store = Store(tmp_path / "study")
    with store.nonce() as nonce:
        assert node_problems(store, nonce, version("tiltlab"), [str(tmp_path)]) == []
        assert node_problems(Store(tmp_path / "own"), nonce, "9.9", [str(tmp_path / "model")]) == [
            f"does not see {tmp_path / 'own'}. Put --out on shared storage, or in S3.",
            f"does not see {tmp_path / 'model'}.",
            f"has tiltlab {version('tiltlab')}, and this command is 9.9.",
        ]
    assert not list(tmp_path.iterdir())


def test_a_study_waits_half_an_hour_for_lost_nodes_and_no_longer(tmp_path, monkeypatch):
    clock, nodes = [0], [{"CPU": 1}] * 2
    monkeypatch.setattr(watch.time, "monotonic", lambda: clock[0] * 60)
    watching = watch.Watch(Store(tmp_path), fit_to(nodes, Resources(workers=2)), lambda: nodes)
    for clock[0], alive in [(10, 1), (29, 2), (58, 1)]:
        nodes = [{"CPU": 1}] * alive
        watching.look()
    clock[0] = 60
    with pytest.raises(RunError, match=r"Nodes were lost.* 2 workers"):
        watching.look()


def test_nor_does_it_wait_for_ever_for_a_node_that_holds_a_whole_group(tmp_path, monkeypatch):
    watching = watch.Watch(
        Store(tmp_path), fit_to([{"CPU": 2}], Resources(workers=2)), lambda: [{"CPU": 1}] * 2
    )
    monkeypatch.setattr(watch, "MINUTES_FOR_NEW_NODES", 0)
    with pytest.raises(RunError, match="No node holds"):
        watching.look()


def test_models_that_the_gpus_cannot_hold_are_refused():
    need = Estimate(worker=50e9, offloaded=0, measurement=64e9, weights=0, states=0)  # two 8B models in fp32
    check_gpus(need, Resources(gpus_per_worker=1, gpus_per_measurement=1), [80e9])
    with pytest.raises(InputError, match=r"64.0 GB .* 1 GPU of 24.0 GB.* to 3 or more"):
        check_gpus(need, Resources(gpus_per_worker=0, gpus_per_measurement=1), [24e9])
    with pytest.raises(InputError, match=r"0.5 GPU of 80.0 GB.* to 1 or more"):
        check_gpus(need, Resources(gpus_per_worker=1, gpus_per_measurement=0.5), [80e9])
    with pytest.raises(InputError, match=r"training worker holds 50.0 GB"):
        check_gpus(need, Resources(gpus_per_worker=1, gpus_per_measurement=2), [40e9])


@pytest.mark.parametrize(("checkpoints", "memory", "jobs"), [(2, 16e9, 2), (2, 10e9, 1), (1, 16e9, 1)])
def test_two_jobs_share_the_cpus_if_there_are_two_and_memory_for_both(checkpoints, memory, jobs):
    need = Estimate(worker=4e9, offloaded=0, measurement=1e9, weights=0, states=0)
    assert (
        jobs_at_once(SimpleNamespace(tasks=[None] * checkpoints), need, Resources(), [{"memory": memory}])
        == jobs
    )


def test_a_dry_run_tells_what_is_cached_and_writes_nothing(tmp_path, tiny_model):
    saved = Path(__file__).parents[1] / "study" / "format-1"
    words = ["run", str(saved / "format-1.yaml"), "only=[skew]", "forecast=false", "--dry-run", "--out"]
    cached = CliRunner().invoke(app, [*words, str(saved)]).output
    assert cached.count("2/8") == 2
    assert "which have been deleted" in cached
    fresh = CliRunner().invoke(app, [*words, str(tmp_path / "out"), f"model={tiny_model}"]).output
    assert "148.4 kB for a measurement" in fresh
    assert "Disk: 741.8 kB of weights" in fresh
    assert not list(tmp_path.iterdir())


def test_the_doctor_starts_ray_and_leaves_nothing_behind(tmp_path):
    command = [Path(sys.executable).with_name("tiltlab"), "doctor", "only=[skew]"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")
    assert "Cluster: 1 node(s)" in result.stdout
    assert result.stdout.endswith("Ready.\n")
    assert not list(tmp_path.iterdir())
