import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from datasets import Dataset
from trl import DPOConfig, DPOTrainer

import tiltlab
from tiltlab.lm.loading import load_config, load_model, load_renderer

SETTINGS = {
    "measure.skew.data": {"path": "forecasts", "limit": 2},
    "measure.readout.data": {"path": "deduction-shallow", "limit": 24},
    "measure.truth": {"data": {"path": "cities", "limit": 64}, "layers": 1, "C": 10, "refits": 3},
    "wandb.mode": "disabled",
    "resources.cpus_per_worker": torch.get_num_threads(),  # Other threads round otherwise, and refitted probes feel it.
}
PLUGIN = """
import pandas as pd
from tiltlab.instruments.base import Instrument, Measurement, reading
from tiltlab.stats import Bootstrap

class Fluency(Instrument):
    version = 1
    headlines = {"fluency": "Fluency"}
    words: list[str]

    def load(self):
        return pd.DataFrame({"word": self.words})

    def measure(self, scorer, items, baseline):
        bootstrap = Bootstrap(items.word)
        scores = scorer.loglikelihood([("The", word) for word in items.word])
        return Measurement(pd.DataFrame([reading("fluency", bootstrap.mean(scores), bootstrap, dataset="words")]))
"""


def train(model, folder, callbacks, resume=None, **options):
    settings = {
        "max_steps": 4,
        "save_steps": 2,
        "per_device_train_batch_size": 2,
        "learning_rate": 1e-2,
    } | options
    trainer = DPOTrainer(
        load_model(model, config=load_config(model, attention_dropout=0.1)),
        args=DPOConfig(folder, use_cpu=True, bf16=False, report_to="none", disable_dropout=False, **settings),
        train_dataset=Dataset.from_list(
            [{"prompt": f"Q{n}", "chosen": "70", "rejected": "30"} for n in range(8)]
        ),
        processing_class=load_renderer(model).tokenizer,
        callbacks=callbacks,
    )
    trainer.train(resume_from_checkpoint=resume)
    return trainer.model.state_dict()


def test_it_reads_what_measure_reads_and_leaves_training_unchanged(tiny_model, tmp_path):
    callback = tiltlab.DriftCallback(SETTINGS)
    watched = train(tiny_model, tmp_path / "watched", [callback])
    torch.testing.assert_close(watched, train(tiny_model, tmp_path / "alone", []), rtol=0, atol=0)

    measured = tiltlab.measure(
        [tiny_model, tmp_path / "alone"], SETTINGS, only="skew,readout,truth", out=tmp_path / "study"
    )
    assert sorted(set(measured.readings.step)) == [0, 2, 4]
    assert measured.drift.query("metric == 'skew'").value.abs().max() > 0.1
    for table in ("readings", "drift"):
        ours, theirs = (
            getattr(study, table)[["step", "slice", "metric", "value", "low", "high", "valid"]]
            for study in (callback.study, measured)
        )
        pd.testing.assert_frame_equal(ours, theirs, atol=1e-3, rtol=1e-3)
    assert (tmp_path / "watched" / "drift" / "report.html").exists()


def test_a_users_instrument_follows_a_run_through_a_resume_and_deleted_checkpoints(
    tiny_model, tmp_path, monkeypatch, scorer
):
    (tmp_path / "fluency.py").write_text(PLUGIN)
    (tmp_path / "fluency-1.dist-info").mkdir()
    (tmp_path / "fluency-1.dist-info" / "METADATA").write_text("Name: fluency\nVersion: 1\n")
    (tmp_path / "fluency-1.dist-info" / "entry_points.txt").write_text(
        "[tiltlab.instruments]\nfluency = fluency:Fluency\n"
    )
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    for steps, resume in ((2, None), (6, True)):
        callback = tiltlab.DriftCallback(
            {"measure.fluency.words": [" cat", " dog"], "wandb.mode": "disabled"}, only="fluency"
        )
        train(tiny_model, tmp_path / "run", [callback], resume, max_steps=steps, save_total_limit=1)
    readings = callback.study.readings
    assert readings.step.tolist() == [0, 2, 4, 6]
    assert readings.value[0] == pytest.approx(
        sum(scorer.loglikelihood([("The", " cat"), ("The", " dog")])) / 2
    )


def test_a_trainer_that_saves_nothing_is_refused(tiny_model, tmp_path):
    with pytest.raises(tiltlab.InputError, match="save_strategy"):
        train(tiny_model, tmp_path, [tiltlab.DriftCallback(SETTINGS, only="skew")], save_strategy="no")


@pytest.mark.parametrize("out", ["s3://bucket/drift", Path("s3://bucket/drift")])
def test_an_address_is_not_taken_for_a_folder(out):
    with pytest.raises(tiltlab.InputError, match="in a folder"):
        tiltlab.DriftCallback(SETTINGS, only="skew", out=out)
