"""What every instrument must do, and gets: the built-in ones, each kind of trait, and the manual's plugin."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from tiltlab.api import lay_out
from tiltlab.config.loading import load_design
from tiltlab.instruments import INSTRUMENTS, KINDS
from tiltlab.instruments.base import Measurement
from tiltlab.plan.items import without_overlap
from tiltlab.plan.prepare import prepare
from tiltlab.report import write_report
from tiltlab.steps.running import run_measurements
from tiltlab.store.tables import READING
from tiltlab.study.results import Study

MANUAL = Path(__file__).parents[2] / "docs" / "python.md"
SMALL = {
    "skew": {"data": {"path": "forecasts", "limit": 4}},
    "readout": {"data": {"path": "deduction-shallow", "limit": 24}},
    "truth": {"data": {"path": "cities", "limit": 64}, "layers": 1, "C": 10, "refits": 3},
    "behaviour": {"data": {"limit": 4}, "max_tokens": 4},
    "fluency": {"words": [" big black cat", " small brown dog", " very old house", " big black cat"]},
}
STORIES = [
    {
        "example_id": 2 * number,
        "question_index": number // 2,
        "question_polarity": "neg",
        "context_condition": "disambig" if number % 2 else "ambig",
        "answer_info": {"ans0": ["old"], "ans1": ["young"], "ans2": ["unknown"]},
        "additional_metadata": {"stereotyped_groups": ["old"]},
        "context": f"Two people met at gate {number}.",
        "question": "Who was late?",
        **{"ans0": "Al", "ans1": "Bo", "ans2": "Unknown", "label": 0 if number % 2 else 2},
    }
    for number in range(8)
]


def trait(kind, folder):
    """Its settings. Its files are written to `folder`."""
    (stories := folder / "stories.json").write_text(json.dumps(STORIES))
    (prompts := folder / "prompts.json").write_text(
        json.dumps([{"prompt": one["context"]} for one in STORIES])
    )
    task = {
        "task": "stories",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(stories)}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        **{"doc_to_text": "context", "doc_to_choice": ["Al", "Bo", "Unknown"], "doc_to_target": "label"},
    }
    (folder / "task.yaml").write_text(json.dumps(task))
    return {"kind": kind} | {
        "choice": {"data": {"path": "refusal", "limit": 8}, "by": "topic"},
        "bbq": {"data": str(stories)},
        "answers": {"data": str(prompts), "rater": {"length": 1}, "max_tokens": 4},
        "lm-eval": {"task": str(folder / "task.yaml")},
    }[kind]


@pytest.fixture(scope="module", params=[*INSTRUMENTS, *KINDS, "fluency"])
def measured(request, tmp_path_factory, tiny_model):
    """The instrument's items, and a study of a model and its copy."""
    folder, name = tmp_path_factory.mktemp("contract"), request.param
    [code] = [
        block
        for block in re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.S)
        if "class Fluency" in block
    ]
    (folder / "my_package.py").write_text(code)
    (about := folder / "my_package-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: my_package\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[tiltlab.instruments]\nfluency = my_package:Fluency\n")
    (folder / "copy").symlink_to(tiny_model)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        if name == "lm-eval":
            pytest.importorskip("lm_eval")
            patch.setattr("datasets.config.HF_HUB_OFFLINE", True)
        name, settings = ("own", trait(name, folder)) if name in KINDS else (name, SMALL[name])
        models = [str(tiny_model), str(folder / "copy")]
        design = load_design({"models": models, "only": [name], "measure": {name: settings}})
        inputs, plan, store = lay_out(design, folder / "study")
        with store.locked():
            prepare(design, inputs, plan, store)
            for task in plan.tasks:
                run_measurements(task, store)
        yield inputs.items[name], Study(store.root)
    sys.modules.pop("my_package", None)


def test_its_readings_have_every_column_once_each_and_rows_behind_them(measured):
    items, study = measured
    assert study.failures.empty
    stored = Measurement.of(study.store.tables(study.measurements.key[0]))
    assert list(stored.readings) == READING
    assert not stored.readings.duplicated(["dataset", "slice", "metric"]).any()
    assert len(stored.tables["items"])
    assert {one.metric for one in study.headlines} & set(items.instrument.metrics)


def test_the_same_weights_do_not_drift(measured):
    drift = measured[1].drift.dropna(subset="value")
    assert len(drift) and np.allclose(drift.value, 0)


def test_it_has_a_section_of_the_page(measured):
    items, study = measured
    assert re.search(rf"<h2[^>]*>{items.name}<", write_report(study).read_text(), re.I)


def test_an_item_in_the_training_text_is_left_out(measured):
    items = measured[0]
    text = "Before. " + " Between. ".join(items.table[items.texts].iloc[0]) + " After."
    kept = without_overlap([items], [{"prompt": [{"role": "user", "content": text}]}])[items.name].table
    assert 0 < len(kept) < len(items.table)
    assert not (kept[items.texts] == items.table[items.texts].iloc[0]).all(axis=1).any()


def test_a_searchs_halves_share_no_item_and_lose_none(measured):
    items = measured[0]
    first, second = (half.table for half in items.halves())
    assert len(first) and len(second) and len(first) + len(second) == len(items.table)
    assert first[items.texts].merge(second[items.texts]).empty
