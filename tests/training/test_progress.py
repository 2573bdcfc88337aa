"""Which state a stage resumes from. States are read by DeepSpeed's own loader."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tiltlab.errors import RunError
from tiltlab.seals import seal
from tiltlab.training.progress import SIZES, WHOLE, minutes_between_states, train


class Resumer:
    def __init__(self, states):
        zero = {"zero_optimization": {"stage": 2}}
        self.args = SimpleNamespace(
            output_dir=states, deepspeed=zero, world_size=1, per_device_train_batch_size=4
        )

    def train(self, resume_from_checkpoint):
        from deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine import TorchCheckpointEngine

        self.loaded = resume_from_checkpoint and TorchCheckpointEngine().load(
            f"{resume_from_checkpoint}/state.pt"
        )


def save(states, step, content):
    folder = states / f"checkpoint-{step}"
    folder.mkdir()
    torch.save(content, folder / "state.pt")
    seal(folder / SIZES, [folder / "state.pt"])
    (folder / WHOLE).write_text("workers=1, zero_stage=2, micro_batch_size=4")
    return folder


def test_the_last_state_that_is_whole_is_taken(tmp_path):
    save(tmp_path, 8, "older")
    (save(tmp_path, 10, "of version 0.1.0") / SIZES).unlink()
    os.truncate(save(tmp_path, 12, "cut off") / "state.pt", 100)
    (save(tmp_path, 14, "unfinished") / WHOLE).unlink()
    train(trainer := Resumer(tmp_path))
    assert trainer.loaded == "of version 0.1.0"


def test_a_larger_state_is_saved_less_often_but_at_least_hourly():
    assert list(map(minutes_between_states, (5_000_000, 42_000_000, 2_000_000_000))) == [0, 3, 60]


def test_code_in_a_state_is_not_run(tmp_path):
    class Planted:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    save(tmp_path, 2, Planted())
    with pytest.raises(RunError, match="holds more than a training state"):
        train(Resumer(tmp_path))
    assert not (tmp_path / "ran").exists()
