"""`format-1/` is what version 0.1.0 wrote for `format-1/format-1.yaml`, less its weights, log and page."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import tiltlab
from tiltlab.api import lay_out
from tiltlab.config.loading import load_design
from tiltlab.report import write_report

SAVED = Path(__file__).with_name("format-1")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SAVED, tmp_path / "study")


def test_it_opens_and_gives_the_tables_that_it_gave_then(folder):
    study = tiltlab.load(folder)
    assert study.measurements.done.tolist() == [True] * 18
    assert set(study.training.stage) == {"sft", "reward", "ppo"}
    assert "optimistic" in write_report(study).read_text()
    for name in ("metrics.csv", "drift.csv"):
        then = pd.read_csv(SAVED / name)
        pd.testing.assert_frame_equal(pd.read_csv(folder / name)[then.columns], then)


def test_its_config_still_has_the_same_steps(folder):
    _, plan, store = lay_out(load_design(folder / "format-1.yaml", ["only=[skew,readout,truth]"]), folder)
    keys = [key for trial in plan.trials for key in trial.keys]
    assert keys
    assert [key for key in keys if not store.done(key)] == []
