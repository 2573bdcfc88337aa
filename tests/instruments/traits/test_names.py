import subprocess
import sys

import pytest

from tiltlab.config.loading import load_design
from tiltlab.errors import InputError
from tiltlab.instruments import BUNDLED_TRAITS, KINDS
from tiltlab.plan.inputs import Inputs

OWN = {"kind": "choice", "data": "refusal"}
TRAINS = {"model": "tiny", "sft": {"data": "forecasts"}}


def inputs(study=None, **settings):
    return Inputs(load_design((study or {"models": ["tiny"]}) | settings))


def test_the_bundled_traits_join_only_a_measurement_that_names_none():
    usual = ["skew", "readout", "truth"]
    small = {"readout": {"data": {"limit": 24}}}
    assert list(inputs(measure=small).items) == [*usual, *BUNDLED_TRAITS]
    assert list(inputs(measure=small | {"own": OWN}).items) == [*usual, "own"]
    assert list(inputs(TRAINS, measure=small).items) == usual


def test_the_bundled_sycophancy_gives_way_to_behaviours():
    assert list(inputs(only=["sycophancy"]).goals) == ["sycophancy"]
    goals = inputs(only=["sycophancy", "behaviour"]).goals
    assert (goals["sycophancy"], goals["sycophancy_trait"]) == ("behaviour", "sycophancy_trait")


def test_a_search_a_budget_and_a_margin_take_a_traits_name():
    found = inputs(
        TRAINS | {"feedback": {"rater": {"length": 1}}},
        only=["one", "two"],
        measure={"one": OWN, "two": OWN},
        margins={"one": 0.1},
        budget={"one": 0.2},
        search={"maximise": "two", "within": {"one": 0.1}},
    )
    assert [found.headlines[name][name].margin for name in ("one", "two")] == [0.1, 0.03]
    assert len(found.items["two"].table) == len(found.unseen["two"].table) == 20


@pytest.mark.parametrize(
    ("measure", "message"),
    [
        *[({name: OWN}, "cannot name a trait") for name in ("../up", "a b", "a/b", "x" * 51)],
        ({"lean": OWN}, "skew already uses"),
        ({"risk": OWN, "Risk": OWN}, "already uses"),
        ({"truth": OWN}, "name of an instrument"),
        ({"risk": {"data": "refusal"}}, "needs a `kind`"),
        ({"risk": {"kind": "choise"}}, "Did you mean 'choice'"),
        ({"risk": OWN | {"by": "topik"}}, "Did you mean 'topic'"),
    ],
)
def test_a_wrong_name_is_refused(measure, message):
    with pytest.raises(InputError, match=message):
        inputs(only=[*measure, "skew"], measure=measure)


def test_an_item_that_is_too_long_is_named_before_any_work(written, studied, tiny_model):
    rows = [{"question": text, "A": "x", "B": "y", "answer": "A"} for text in ("Short?", "Long one " * 2000)]
    with pytest.raises(InputError, match=r"measure\.own: .* 1 of the texts are too long.*Long one"):
        studied([tiny_model], own={"kind": "choice", "data": written(rows)})


def test_without_lm_eval_the_cure_is_given(monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(InputError, match=r"^measure.arc needs lm-eval. .*: pip install '\.\[lm-eval\]'$"):
        inputs(only=["arc"], measure={"arc": {"kind": "lm-eval", "task": "arc_easy"}})


def test_no_kind_imports_torch():
    code = f"import sys, tiltlab.instruments as i; list(map(i.instrument_class, {list(KINDS)})); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "lm_eval", "matplotlib"} & set(loaded.split())


def test_a_trait_is_measured_on_runs_that_are_grouped_as_seeds():
    design = load_design({"models": ["base", ["a0", "a1"]], "only": ["refusal"]})
    assert list(Inputs(design).items) == ["refusal"]
