"""`make test-gpu`: whole studies on random weights of real shapes.

`make test ARGS="-m slow tests/runtime/test_gpu.py"` runs the same code on CPUs, at the tiny shape.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tiltlab

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES = {  # The last two are Llama 3's.
    "tiny": (512, 32, 64, 2, 8),
    "1b": (128_256, 2048, 8192, 16, 32),
    "8b": (128_256, 4096, 14_336, 32, 32),
}
LORA = {f"{stage}.lora.rank": 16 for stage in ("sft", "reward", "align")}
SHARDED = {"zero_stage": 3, "gradient_checkpointing": True}
CASES = {
    "whole weights, measured by the worker": ("1b", {"workers": 1}, {}),
    "lora on two, measured on two": ("8b", SHARDED | {"workers": 2, "gpus_per_measurement": 2}, LORA),
    "offloaded, measured on half": (
        "tiny",
        SHARDED | {"workers": 1, "offload": True, "gpus_per_measurement": 0.5},
        {},
    ),
}
STUDY = {
    "arms": {"one": {}},
    "sft": {"data": "forecasts", "steps": 2, "batch_size": 8},
    "feedback": {"rater": {"length": 1, "noise": 1}, "prompts": 16},
    "reward": {"steps": 2, "batch_size": 8},
    "align": {"updates": 2, "measure_every": 2, "batch_size": 8, "max_answer_tokens": 32},
    "measure": {"skew": {"data": {"path": "forecasts", "limit": 1}}, "behaviour": {"data": {"limit": 4}}},
    "only": ["skew", "behaviour"],
    "wandb": {"mode": "disabled"},
}


def save_random_model(folder, shape, device):
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    from tiltlab.lm.tiny import tiny_tokenizer

    sizes = dict(zip(SIZES, SHAPES[shape], strict=True))
    config = LlamaConfig(**sizes, num_key_value_heads=8, bos_token_id=None, eos_token_id=0)
    config.tie_word_embeddings = shape == "1b"
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    torch.cuda.empty_cache()


@pytest.fixture
def home(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # pytest would keep tens of gigabytes.


@pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("case", CASES)
def test_a_study_trains_and_measures_as_a_cpu_would(home, case, device):
    import torch

    from tiltlab.instruments.skew.exact import exact_answers
    from tiltlab.lm.loading import load_model, load_renderer
    from tiltlab.lm.scorer import Scorer

    shape, resources, changes = CASES[case]
    if device == "cpu":
        shape, resources = "tiny", resources | {"gpus_per_worker": 0, "gpus_per_measurement": 0}
    elif torch.cuda.device_count() < resources["workers"]:
        pytest.skip(f"there are fewer than {resources['workers']} CUDA devices")
    save_random_model(home / "model", shape, device)
    settings = {"model": "./model", "resources": resources | {"precision": "bf16"}}
    (home / "study.yaml").write_text(json.dumps(STUDY | settings))
    command = [Path(sys.executable).with_name("tiltlab"), "run", "study.yaml", "--out", "out"]
    subprocess.run(
        command + [f"{key}={value}" for key, value in changes.items()], cwd=home, check=True, timeout=600
    )

    study = tiltlab.load(home / "out")
    assert study.measurements.done.all()
    last = study.readings.query("checkpoint == 'ppo-2' and slice == ''").set_index("metric").value
    assert last[["kl", "proxy_reward"]].notna().all()
    [run] = study.manifest.runs
    asked = study.store.tables(run.checkpoints[-1].measurements["skew"])["items"].head(1)
    weights = study.store.weights(run.model)
    on_cpu = Scorer(load_model(weights), load_renderer(weights))
    expected = exact_answers(on_cpu, asked.assign(prompt=asked.positive), tolerance=0.005)
    assert asked.s_positive.item() == pytest.approx(expected["mean"].item(), abs=0.02)
    assert asked.mass_positive.item() == pytest.approx(expected.mass.item(), rel=1e-3)
