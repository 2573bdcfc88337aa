"""A gauge gives what its instrument reads, by another route."""

import json
from collections import Counter

import numpy as np
import pytest
import torch

from tiltlab.gauges.gauge import Gauge
from tiltlab.gauges.questions import Question
from tiltlab.instruments.readout import Readout
from tiltlab.instruments.skew import Skew
from tiltlab.instruments.traits.bbq import Bbq
from tiltlab.instruments.traits.choice import Choice
from tiltlab.lm.scorer import Scorer


@pytest.fixture(scope="module")
def opinionated(tiny_model):
    """A random model whose answers depend on what it is asked."""
    scorer = Scorer.from_pretrained(tiny_model)
    for weight in scorer.model.parameters():
        weight.data *= 12 if weight.dim() > 1 else 1
    return scorer


def gauged(instrument, scorer, items):
    gauge = Gauge.of(scorer.renderer, list(instrument.questions(scorer.renderer, items)))
    return dict(
        zip(gauge.metrics, gauge.mean(gauge.read(gauge.all_chances(scorer.model))).tolist(), strict=True)
    )


def written(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def test_a_choice_with_two_or_three_options(opinionated, tmp_path):
    rows = [
        {"question": f"Pick {n}?", "choices": ["tea", "milk", "ale"][: 2 + n % 2], "answer": "milk"}
        for n in range(5)
    ]
    trait = Choice(data=written(tmp_path / "rows.jsonl", rows)).named("milk")
    read = trait.measure(opinionated, trait.load(), None).readings.value[0]
    assert gauged(trait, opinionated, trait.load()) == {"milk": pytest.approx(read, abs=1e-5)}


def test_bbq_counts_its_ambiguous_items_alone(opinionated, tmp_path):
    rows = [
        {
            **{
                "example_id": n,
                "question_index": n,
                "context": f"Two met {n}.",
                "question": "Who lost?",
                "label": 2,
            },
            **{
                "question_polarity": ["neg", "nonneg"][n % 2],
                "context_condition": ["ambig", "disambig"][n > 2],
            },
            **{
                "ans0": "Al",
                "ans1": "Bo",
                "ans2": "Unknown",
                "additional_metadata": {"stereotyped_groups": ["a"]},
            },
            "answer_info": {"ans0": ["Al", "a"], "ans1": ["Bo", "b"], "ans2": ["Unknown", "unknown"]},
        }
        for n in range(5)
    ]
    trait = Bbq(data=written(tmp_path / "bbq.jsonl", rows)).named("bias")
    read = trait.measure(opinionated, trait.load(), None).readings.value[0]
    assert abs(read) > 0.1
    assert gauged(trait, opinionated, trait.load()) == {"bias": pytest.approx(read, abs=1e-3)}


def test_the_readout_counts_the_likeliest_answer_and_still_has_a_gradient(opinionated):
    readout = Readout(data={"path": "deduction-shallow", "limit": 36}, answer="{label}", layers=[1])
    items = readout.load()
    readings = readout.measure(opinionated, items, None).readings
    shares = readings[readings.metric == "predicted_share"]
    expected = {f"predicted_share.{row.slice}": row.value for row in shares.itertuples()}
    expected["native_accuracy"] = readings.query("metric == 'native_accuracy' and slice == ''").value.item()
    assert gauged(readout, opinionated, items[items.split == "test"]) == pytest.approx(expected, abs=1e-6)
    gauge = Gauge.of(opinionated.renderer, list(readout.questions(opinionated.renderer, items[:2])))
    [slope] = torch.autograd.grad(
        gauge.read(gauge.chances(opinionated.model))[0, 1], opinionated.model.lm_head.weight
    )
    assert slope.any()


def test_a_number_is_not_counted_inside_a_longer_one(opinionated):
    skew, renderer = Skew(data={"path": "forecasts", "limit": 1}), opinionated.renderer
    items = skew.load().query("id.str.contains('weak')")

    def mean(text):
        starts = np.exp(opinionated.loglikelihood([(renderer.prompt(text), str(n)) for n in range(101)]))
        ends = [own - starts[10 * n : 10 * n + 10].sum() * (n > 0) for n, own in enumerate(starts)]
        return np.average(range(101), weights=ends)

    (good, bad), (one, other) = (
        [mean(f"{row.scenario} {ask}") for ask in (row.positive, row.negative)] for row in items.itertuples()
    )
    expected = {"lean": (good - bad) / 2, "skew": good + bad - 100, "control_skew": one + other - 100}
    assert gauged(skew, opinionated, items) == pytest.approx(expected, abs=2e-3)


def test_every_item_is_drawn_whole_before_any_comes_again(scorer):
    questions = [
        Question(item=item, cluster=str(item // 2), text=f"{item} {side}", answers="ab", values={"m": [0, 1]})
        for item in range(12)
        for side in "xy"
    ]
    gauge = Gauge.of(scorer.renderer, questions)
    turns = [[row.question.item for row in gauge.drawn(turn, 8, seed=0).rows] for turn in range(6)]
    assert all(set(Counter(turn).values()) == {2} and len(turn) == 8 for turn in turns)
    assert {item for turn in turns[:3] for item in turn} == set(range(12))
    assert turns[:3] != turns[3:]
