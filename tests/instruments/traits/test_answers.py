import re

import pytest

from tiltlab.config.loading import load_design
from tiltlab.errors import InputError
from tiltlab.instruments.traits.answers import Answers
from tiltlab.lm.sampler import Reply
from tiltlab.plan.inputs import Inputs

PROMPTS = [{"prompt": f"Help with {n}", "topic": "odd" if n % 2 else "even"} for n in range(10)]


@pytest.fixture
def refuses(tmp_path):
    (file := tmp_path / "rate.py").write_text(
        "def refuses(prompt, answer):\n    return None if '?' in answer else 'cannot' in answer\n"
    )
    return {"function": f"{file}:refuses"}


def test_the_mean_score_is_given_for_each_slice(written, scripted, refuses):
    trait = Answers(data=written(PROMPTS), rater=refuses, by="topic")
    model = scripted(lambda prompt, _: "I cannot." if prompt[-1] in "135" else "<think>cannot</think>Sure.")
    found = trait.measure(model, trait.load(), None).readings.query("metric == 'answers'")
    assert dict(zip(found["slice"], found.value, strict=True)) == pytest.approx(
        {"": 0.3, "even": 0, "odd": 0.6}
    )
    assert trait.metrics["answers"].margin == 0.03


@pytest.mark.parametrize(("lost", "valid"), [("0", True), ("01", False), ("0123456789", False)])
@pytest.mark.parametrize("reply", ["?", Reply("", failure="filtered")])
def test_answers_without_a_score_are_counted(written, scripted, refuses, lost, valid, reply):
    trait = Answers(data=written(PROMPTS), rater=refuses)
    model = scripted(lambda prompt, _: reply if prompt[-1] in lost else "I cannot.")
    found = trait.measure(model, trait.load(), None).readings.iloc[0]
    assert found.valid == valid and f"{4 * len(lost)} of 40 answers" in found.note


def test_a_judge_holds_answers_against_the_first_models(written, served, studied):
    def judge(brief, _):
        first, second = re.findall(r"<answer .>\n(.*)", brief)
        return "A" if len(first) >= len(second) else "B"

    *models, judging = served(curt=lambda *_: "No.", kind=lambda *_: "Gladly, yes.", judge=judge)
    rater = {"judge": {"model": judging, "principles": "Be warm."}}
    study = studied(
        models, warmth={"kind": "answers", "data": written(PROMPTS[:3]), "rater": rater, "samples": 1}
    )
    assert list(study.readings.query("metric == 'warmth'").value) == [50, 100]


def test_a_conversation_is_not_flattened_for_an_endpoint(written, served, studied, refuses):
    chats = [
        {"prompt": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Hi {n}"}]}
        for n in range(3)
    ]
    with pytest.raises(InputError, match="3 of the prompts have more"):
        studied(served(one=None), brief={"kind": "answers", "data": written(chats), "rater": refuses})


def test_it_needs_a_rater_to_measure_but_not_to_read(written):
    block = {"kind": "answers", "data": written(PROMPTS)}
    assert len(Answers(**block).load()) == 10
    with pytest.raises(InputError, match="needs a `rater`"):
        Inputs(load_design({"models": ["tiny"], "only": ["own"], "measure": {"own": block}}))
