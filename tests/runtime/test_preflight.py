import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tiltlab.cli import app
from tiltlab.config.resources import Resources
from tiltlab.errors import RunError
from tiltlab.runtime import watch
from tiltlab.runtime.preflight import node_problems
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
    watching = watch.Watch(Store(tmp_path), Resources(workers=2), lambda: nodes)
    for clock[0], alive in [(10, 1), (29, 2), (58, 1)]:
        nodes = [{"CPU": 1}] * alive
        watching.look()
    clock[0] = 60
    with pytest.raises(RunError, match=r"Nodes were lost.* 2 workers"):
        watching.look()


def test_a_dry_run_tells_what_is_cached_and_writes_nothing(tmp_path, tiny_model):
    saved = Path(__file__).parents[1] / "study" / "format-1"
    words = ["run", str(saved / "format-1.yaml"), "only=[skew]", "--dry-run", "--out"]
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
