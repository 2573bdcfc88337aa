import json
import subprocess
import sys
from pathlib import Path

import pytest

import tiltlab

pytestmark = pytest.mark.gpu


def tiltlab_command(*words):
    subprocess.run([Path(sys.executable).with_name("tiltlab"), *map(str, words)], check=True, timeout=1200)


def skews(folder):
    return tiltlab.load(folder).readings.query("metric == 'skew' and slice == ''").value.tolist()


@pytest.mark.parametrize("gpus", [1, 2])
def test_a_study_trains_offloaded_and_measures_as_a_cpu_would(tmp_path, gpus):
    import torch

    if torch.cuda.device_count() < gpus:
        pytest.skip(f"there are fewer than {gpus} CUDA devices")
    resources = {"workers": gpus, "zero_stage": 3, "precision": "bf16", "offload": True}
    resources |= {"gradient_checkpointing": True, "gpus_per_measurement": 0.5 if gpus == 1 else 2}
    tiltlab_command("run", "smoke", f"resources={json.dumps(resources)}", "--out", tmp_path / "gpu")
    study = tiltlab.load(tmp_path / "gpu")
    assert study.measurements.done.all()
    last = study.store.weights(study.manifest.runs[-1].model)
    on_cpu = ["resources.gpus_per_worker=0", "measure.skew.data={path: forecasts, limit: 2}"]
    tiltlab_command("measure", last, "--only", "skew", *on_cpu, "--out", tmp_path / "cpu")
    assert skews(tmp_path / "cpu") == pytest.approx(skews(tmp_path / "gpu")[-1:], abs=0.05)
