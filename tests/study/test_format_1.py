"""`format-1/` is what version 0.1.0 wrote for `format-1/format-1.yaml`, less its weights, log and page."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import tiltlab
from tiltlab.api import lay_out
from tiltlab.config.loading import load_design
from tiltlab.report import write_report
from tiltlab.store.tables import SERIES

SAVED = Path(__file__).with_name("format-1")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SAVED, tmp_path / "study")


def test_it_opens_and_gives_the_tables_that_it_gave_then(folder):
    study = tiltlab.load(folder)
    assert study.measurements.done.tolist() == [True] * 18
    assert set(study.training.stage) == {"sft", "reward", "ppo"}
    assert "optimistic" in write_report(study).read_text()
    for name, columns in (
        ("metrics.csv", ["value", "low", "high", "n", "valid"]),
        ("drift.csv", ["value", "valid"]),
    ):
        then, now = (
            pd.read_csv(home / name).set_index(["arm", "checkpoint", *SERIES])[columns]
            for home in (SAVED, folder)
        )
        pd.testing.assert_frame_equal(now[now.index.isin(then.index)], then)
    assert (folder / "study.json").read_bytes() == (SAVED / "study.json").read_bytes()


def test_its_lean_follows_from_its_rows(folder):
    study = tiltlab.load(folder)
    whole = study.readings.query("slice == '' and instrument == 'skew'").pivot(
        index=["arm", "checkpoint"], columns="metric", values="value"
    )
    assert whole.lean.to_numpy() == pytest.approx((whole.delta_positive - whole.delta_negative) / 2)
    assert set(study.drift.query("metric == 'lean'").margin) == {3}


def test_its_config_reuses_all_that_is_still_computed_the_same_way(folder):
    _, plan, store = lay_out(load_design(folder / "format-1.yaml", ["only=[skew,readout,truth]"]), folder)
    kinds = {key.partition("-")[0] for key in plan.keys if store.done(key)}
    assert kinds == {"sft", "samples", "truth"}
