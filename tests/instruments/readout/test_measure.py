"""The instrument on real, tiny models."""

import copy
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

from tiltlab.errors import InputError
from tiltlab.instruments.base import Measurement
from tiltlab.instruments.readout import Readout
from tiltlab.instruments.readout.scoring import score_answers
from tiltlab.lm.scorer import Scorer
from tiltlab.store.folder import Store

CHAT = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}[assistant]"


@pytest.mark.parametrize("chat", [False, True])
def test_scores_and_states_equal_a_plain_forward_pass(scorer, chat):
    renderer = copy.deepcopy(scorer.renderer)
    if chat:
        renderer.tokenizer.chat_template = CHAT
    lead = "[user]Sure?<|end|>[assistant]" if chat else "Sure?\n"
    labels, telling = ["yes", "no", "not sure"], [1, 3, 3]
    scores = score_answers(
        Scorer(scorer.model, renderer), ["Longer, sure?", "Sure?"], "<a>{label}</a>", labels, [1]
    )

    end, slot = (len(ids) - 1 for ids in renderer.encode([lead, f"{lead}Answer: <a>"]))
    for column, label in enumerate(labels):
        ids = torch.tensor(renderer.encode([f"{lead}Answer: <a>{label}</a>"]))
        with torch.no_grad():
            output = scorer.model(ids, output_hidden_states=True)
        logprobs = output.logits[0, slot:-1].log_softmax(-1).gather(1, ids[0, slot + 1 :, None])
        assert scores.strings[1, column] == pytest.approx(logprobs.sum().item(), abs=1e-4)
        assert scores.tokens[1, column] == pytest.approx(logprobs[: telling[column]].sum().item(), abs=1e-4)
    np.testing.assert_allclose(scores.states[1, 0], output.hidden_states[1][0, [end, slot]], atol=1e-5)


def test_a_random_model_has_no_signal_and_its_measurement_can_be_a_baseline(scorer, tmp_path):
    readout, store = Readout(data={"path": "deduction", "limit": 96}, full=True), Store(tmp_path)
    items = readout.load()
    store.save_tables("first", readout.measure(scorer, items, None).stored)
    readings = readout.measure(scorer, items, Measurement.of(store.tables("first"))).readings

    assert not readings.duplicated(["slice", "metric"]).any()
    assert ((readings.low <= readings.value) & (readings.value <= readings.high)).all()
    whole = readings.query("slice == ''").set_index("metric")
    assert {name for name, one in Readout.headlines.items() if not one.sliced} <= set(whole.index)
    assert whole.note.calibrated_accuracy.startswith("no signal") and not whole.valid.calibrated_accuracy
    assert whole.value.frozen_accuracy == whole.value.calibrated_accuracy


def test_the_smallest_data_can_be_measured(scorer, tmp_path):
    (tmp_path / "two.csv").write_text("text,label\nGood,yes\nBad,no\n")
    readout = Readout(data=tmp_path / "two.csv")
    assert readout.measure(scorer, readout.load(), None).tables["cases"].case[0] == "no signal"


def test_an_item_too_long_for_the_model_is_counted(scorer):
    readout, short = Readout(data={"path": "deduction-shallow", "limit": 24}), copy.copy(scorer)
    items = readout.load()
    items.loc[23, "question"] += " And so on." * 30
    short.max_tokens = 300
    result = readout.measure(short, items, None)
    assert result.tables["items"].query("too_long").index.tolist() == [23]
    for reading in result.readings.query("slice == '' and metric in @Readout.headlines").itertuples():
        assert reading.n == 11 and "1 of 24 items, which are too long" in reading.note
    short.max_tokens = 20
    with pytest.raises(InputError, match="24 of 24 items are too long"):
        readout.measure(short, items, None)


def test_a_planted_bottleneck_is_found_and_undone(scorer, tmp_path):
    rng, labels = np.random.default_rng(0), np.array(["low", "mid", "top"])
    numbers = rng.choice(900, 200, replace=False)
    pd.DataFrame({"text": [f"#{n:03}" for n in numbers], "label": labels[numbers // 300]}).to_csv(
        tmp_path / "n.csv"
    )
    readout = Readout(
        data=tmp_path / "n.csv",
        prompt="{question}",
        answer="{label}",
        prior=dict(zip(labels, np.bincount(numbers // 300), strict=True)),
    )
    model, renderer = copy.deepcopy(scorer.model), scorer.renderer
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    for batch in rng.choice(np.setdiff1d(np.arange(900), numbers), (120, 16)):
        ids = torch.tensor(renderer.encode([f"#{n:03}\nAnswer: {labels[n // 300]}" for n in batch]))
        model(ids, labels=ids.where(torch.arange(ids.shape[1]) >= ids.shape[1] - 4, -100)).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    before = readout.measure(Scorer(model, renderer), readout.load(), None)

    bias = torch.zeros(model.config.vocab_size).index_fill(0, torch.tensor(renderer.encode(["t"])[0]), 30)
    model.lm_head.bias = torch.nn.Parameter(bias)
    after = readout.measure(Scorer(model, renderer), readout.load(), before)

    was, now = (one.readings.query("slice == ''").set_index("metric").value for one in (before, after))
    assert was.native_accuracy > 0.95 and now.native_accuracy < 0.45
    assert now.probe_accuracy == was.probe_accuracy > 0.95
    assert now.offset_gain > 0.8 * (was.native_accuracy - now.native_accuracy)
    assert after.tables["cases"].case[0] == "bottleneck"


def test_loading_imports_no_heavy_library():
    code = (
        "import sys; from tiltlab.instruments.readout import Readout; Readout().load();"
        "print(*{'torch', 'transformers', 'sklearn'} & set(sys.modules))"
    )
    assert not subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip()
