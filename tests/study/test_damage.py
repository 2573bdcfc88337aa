"""Damage and changed settings, in a folder with empty markers and in one with today's."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner

import tiltlab
from tiltlab.api import lay_out
from tiltlab.cli import app
from tiltlab.config.loading import load_design
from tiltlab.errors import InputError
from tiltlab.plan.changes import changes
from tiltlab.plan.prepare import prepare
from tiltlab.plan.retention import mend
from tiltlab.report.files import update_report
from tiltlab.store.folder import Store

from ..planted import PlantedFolder

SAVED = Path(__file__).with_name("format-1")
SKEW, PPO = "skew-3ce1391193b98205", "ppo-065af6b451c448ce"


@pytest.fixture(params=["empty markers", "sealed"])
def store(request, tmp_path):
    store = Store(shutil.copytree(SAVED, tmp_path / "study"))
    store.weights(f"{PPO}-1").mkdir()
    save_file({"weight": np.ones(64)}, store.weights(f"{PPO}-1") / "model.safetensors")
    for folder in (store.root / "steps").iterdir() if request.param == "sealed" else ():
        (folder / "DONE").unlink()
        store.commit(folder.name)
    return store


def laid_out(store, *overrides):
    design = load_design(store.root / "format-1.yaml", ["only=[skew]", *overrides])
    return design, *lay_out(design, store.root)


def cut(file):
    os.truncate(file, file.stat().st_size // 2)


def blanked(file):
    file.write_bytes(bytes(file.stat().st_size))


def refusal_to_report(store):
    result = CliRunner().invoke(app, ["report", str(store.root)])
    assert result.exit_code == 2 and "Run the study again" in result.output
    assert (store.root / "metrics.csv").read_bytes() == (SAVED / "metrics.csv").read_bytes()
    return result.output


@pytest.mark.parametrize("harm", [cut, blanked, Path.unlink])
@pytest.mark.parametrize(("key", "name"), [(SKEW, "items.parquet"), (PPO, "history.jsonl")])
def test_a_damaged_result_is_named_and_replaces_no_output(store, harm, key, name):
    harm(store.folder(key) / name)
    assert store.damage() == {key: f"The step {key} is damaged ({name})."}
    assert f"{key} is damaged ({name})" in refusal_to_report(store)
    with pytest.raises(InputError, match=f"{key} is damaged"):
        tiltlab.load(store.root)


def test_one_changed_digit_is_noticed(tmp_path):
    store = Store(tmp_path)
    store.save_rows("rows-1", [{"input_ids": [7]}], {})
    (store.folder("rows-1") / "rows.json").write_text('[{"input_ids": [8]}]')
    assert list(store.damage()) == ["rows-1"]


def test_damaged_steps_are_reopened_and_stay_named_until_they_are_computed(store, caplog):
    cut(store.weights(f"{PPO}-1") / "model.safetensors")
    cut(store.folder(SKEW) / "readings.parquet")
    plan = laid_out(store)[2]
    assert list(mend(plan, store)) == [f"{PPO}-1", SKEW]
    assert (store.done(f"{PPO}-1"), store.done(SKEW), store.damage()) == (False, False, {})
    tiltlab.load(store.root)
    assert f"The step {SKEW} is missing" in caplog.text


def test_results_open_beside_cut_weights_with_a_warning(store, caplog):
    cut(store.weights(f"{PPO}-1") / "model.safetensors")
    assert tiltlab.load(store.root).measurements.done.all()
    assert f"{PPO}-1 is damaged (model/model.safetensors). Run the study again" in caplog.text


def test_a_step_that_is_gone_does_not_shrink_the_report(store):
    shutil.rmtree(store.folder(SKEW))
    said = []
    update_report(tiltlab.load(store.root), said.append)
    assert SKEW in said[0] and said[0] in refusal_to_report(store)


def test_a_changed_study_says_what_changed_and_its_earlier_results_still_open(tmp_path):
    store, said = Store(shutil.copytree(SAVED, tmp_path / "study")), []
    before = tiltlab.load(store.root).drift
    for overrides in ([], ["resources.keep=final"], ["align.kl_coef=0.5"]):
        manifest = prepare(*laid_out(store, *overrides), said.append)
        if not store.done(key := manifest.runs[0].checkpoints[0].measurements["skew"]):
            store.save_tables(key, store.tables(SKEW))
    earlier = store.root / "earlier"
    assert said == [
        f"Changed since the last run: only ([] → ['skew']). The earlier results are in {earlier / '1'}.",
        f"Changed since the last run: align.kl_coef (0.05 → 0.5). The earlier results are in {earlier / '2'}.",
    ]
    assert (earlier / "1/metrics.csv").read_bytes() == (SAVED / "metrics.csv").read_bytes()
    pd.testing.assert_frame_equal(tiltlab.load(earlier / "1").drift, before)
    with pytest.raises(InputError, match="holds earlier results"):
        Store(earlier / "1").check_ours()


def test_new_weights_and_lost_checkpoints_are_changes_and_new_checkpoints_are_not(tmp_path):
    def manifest(steps, version=""):
        about = {"name": "a", "config": {"models": ["run"]}, "versions": {}, "data": []}
        planned = PlantedFolder(tmp_path).write_plan(
            {"main": {}}, [0], steps, {"skew": {}}, version=version, **about
        )
        return planned.manifest

    assert changes(manifest([1]), manifest([1, 2])) == []
    assert changes(manifest([1, 2]), manifest([1])) == ["the checkpoints (ppo-2 no longer among them)"]
    assert changes(manifest([1]), manifest([1], "2"))[0].startswith("a model's files")
