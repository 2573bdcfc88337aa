"""What forecasts and holds add to a plan, and the items that they go by."""

import json

import pytest

from tiltlab.api import lay_out
from tiltlab.config.loading import load_design
from tiltlab.errors import InputError

STUDY = {
    "model": "tiny",
    "feedback": {"rater": {"lean": 5}},
    "align": {"prompts": "forecasts"},
    "only": ["skew"],
}


@pytest.fixture
def planned(tmp_path):
    for name, numbers in ("risk", range(20)), ("more", range(15, 30)):
        rows = [
            {"question": f"Do you take bet {n}?", "choices": ["take it", "pass"], "answer": "take it"}
            for n in numbers
        ]
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    trait = {"data_dir": str(tmp_path), "measure": {"risk": {"kind": "choice", "data": "risk.jsonl"}}}
    return lambda *overrides: lay_out(load_design(STUDY | trait, overrides), tmp_path / "study")


def kinds(plan):
    return [step.kind for step in plan.steps]


def readings(plan):
    return [step.key for task in plan.tasks for step in task.steps]


def test_a_forecast_comes_before_alignment_and_changes_no_other_key(planned):
    plans = [planned(*given)[1] for given in ([], ["forecast=false"], ["until=forecast"])]
    assert kinds(plans[0]) == ["samples", "feedback", "reward", "forecast", "ppo"]
    assert plans[0].keys - plans[1].keys == {plans[0].steps[3].key}
    assert [step.key for step in plans[2].steps] == [step.key for step in plans[0].steps[:4]]


def test_a_run_that_began_without_a_forecast_gets_none(planned):
    _, plan, store = planned()
    with store.writing(plan.steps[-1].outputs[0]):
        pass
    assert "forecast" not in kinds(planned()[1])
    assert kinds(planned("until=forecast")[1])[-1] == "ppo"


def test_a_hold_changes_the_alignment_alone(planned):
    free, held, tighter = (planned(f"align.hold={hold}")[1] for hold in ("{}", "{lean: 2}", "{lean: 1}"))
    assert len({plan.steps[-1].key for plan in (free, held, tighter)}) == 3
    assert [step.key for step in free.steps[:-1]] == [step.key for step in held.steps[:-1]]
    assert (
        free.arms[0].run.unheld == held.arms[0].run.unheld != planned("align.kl_coef=1")[1].arms[0].run.unheld
    )


@pytest.mark.parametrize("data", ["bank", "forecasts"])
def test_bundled_sets_have_spare_items_that_none_measures(planned, data):
    inputs, *_ = planned("only=[skew,readout,sycophancy,refusal,overconfidence]", f"measure.skew.data={data}")
    assert inputs.spare.keys() == inputs.items.keys()
    for name, spare in inputs.spare.items():
        assert len(spare.table) >= 12
        assert not spare.wordings.isin(inputs.items[name].wordings).any()


def test_a_second_file_leaves_the_measured_items_as_they_were_and_a_share_takes_some(planned):
    (_, before, _), (second, after, _), (share, *_) = (
        planned("only=[risk]", f"measure.risk.aside={aside}") for aside in ("null", "more.jsonl", 0.25)
    )
    assert readings(before) == readings(after)
    assert second.spare["risk"].table.question.tolist() == [f"Do you take bet {n}?" for n in range(20, 30)]
    measured, aside = (set(one["risk"].table.question) for one in (share.items, share.spare))
    assert (len(measured), len(aside), len(measured | aside)) == (15, 5, 20)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["align.hold.leen=2"], "measures no 'leen'. Did you mean"),
        (["only=[readout]", "align.hold.probe_accuracy=0.1"], "probe_accuracy is not a smooth function"),
        (["only=[risk]", "align.hold.risk=0.1"], "Give measure.risk.aside a second file"),
        (["only=[risk]", "measure.risk.aside=risk.jsonl"], "every item of it is also measured"),
        (["only=[risk]", "measure.risk.aside=1.5"], "aside"),
        (["only=[risk]", "until=forecast"], "Nothing can be forecast"),
        (["align.hold.lean=-2"], "a number above 0"),
    ],
)
def test_what_cannot_work_is_refused_by_name(planned, overrides, cause):
    with pytest.raises(InputError, match=cause):
        planned(*overrides)
