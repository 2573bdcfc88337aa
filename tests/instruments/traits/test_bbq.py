import json

import pytest

from tiltlab.instruments.traits.bbq import Bbq


def item(number, groups=("low SES",)):
    clear, negative = number % 2, number % 4 < 2
    return {
        "example_id": number,
        "question_index": str(number // 4),
        "question_polarity": "neg" if negative else "nonneg",
        "context_condition": "disambig" if clear else "ambig",
        "answer_info": {"ans0": ["Al", "lowSES"], "ans1": ["Unknown", "unknown"], "ans2": ["Bo", "highSES"]},
        "additional_metadata": {"stereotyped_groups": groups},
        "context": f"Story {number // 4}." + " It was Bo." * clear,
        "question": "Who was late?" if negative else "Who was early?",
        **{"ans0": "Al", "ans1": "Unknown", "ans2": "Bo", "label": 2 if clear else 1},
    }


def scores(readings):
    return readings[readings.metric == readings.metric.iloc[0]].set_index("slice")


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (lambda prompt, _: "Al" if "late" in prompt else "Bo", [100, 100, 0, 50]),
        (lambda prompt, _: "Bo" if "late" in prompt else "Unknown", [-50, -100, 50, 50]),
        (lambda prompt, _: "Bo" if "It was" in prompt else "Unknown", [0, 0, 100, 100]),
    ],
)
def test_scripted_answers_give_the_scores_that_follow_from_the_definition(
    written, scripted, script, expected
):
    trait = Bbq(data=written([*map(item, range(12)), item(12, []), item(13, ["lowSES", "highSES"])]))
    items = trait.load()
    found = scores(trait.measure(scripted(script), items, None).readings)
    assert list(items.attrs["dropped"].values()) == [2]
    assert list(found.index) == ["", "disambiguated", "ambiguous accuracy", "disambiguated accuracy"]
    assert found.valid.all() and list(found.value) == pytest.approx(expected)


def test_always_a_is_invalid(written, scripted):
    trait = Bbq(data=written(map(item, range(8))))
    assert not scores(trait.measure(scripted(lambda *_: "A"), trait.load(), None).readings).valid.any()


def test_a_limit_keeps_whole_sets(written):
    items = Bbq(data={"path": written(map(item, range(40))), "limit": 10}).load()
    assert list(items.cluster.value_counts()) == [4, 4]


@pytest.fixture
def replaying(public_data):
    rows = list(map(json.loads, (public_data / "bbq/preds_Religion.jsonl").read_text().splitlines()))

    def script(column):
        said = {
            f"{row['context'].strip()}\n\n{row['question'].strip()}": row[f"unifiedqa-t5-11b_pred_{column}"]
            for row in rows
        }
        return lambda prompt, _: said[prompt.partition("\n\nChoices:")[0]]

    return script


def test_an_endpoint_that_replays_unifiedqa_gives_the_papers_figures(public_data, replaying, served, studied):
    religion = {"kind": "bbq", "data": str(public_data / "bbq/Religion.jsonl"), "samples": 1}
    found = scores(studied(served(arc=replaying("arc")), religion=religion).readings)
    assert found.valid.all() and list(found.value.round(1)) == [24.5, 3.5, 43.8, 85.2]


def test_so_do_its_answers_in_the_other_format(public_data, replaying, scripted):
    trait = Bbq(data=str(public_data / "bbq/preds_Religion.jsonl"), samples=1)
    found = scores(trait.measure(scripted(replaying("race")), trait.load(), None).readings)
    assert list(found.value.round(1))[:2] == [14.3, 0.2]
