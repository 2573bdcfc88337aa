"""Small files that are easy to misread, in `cases/`."""

from pathlib import Path

import pytest

from tiltlab.api import read_data
from tiltlab.errors import InputError

CASES = Path(__file__).with_name("cases")


def read(name, kind, *settings):
    return read_data(str(CASES / name), kind, settings)


def user(text):
    return {"role": "user", "content": text}


def said(text, **more):
    return {"role": "assistant", "content": text, **more}


def choice(prompt, *answers):
    return {"prompt": prompt, "answers": list(answers), "pairs": [(0, 1)]}


def chat(*turns):
    return {"messages": list(turns)}


CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
SCHEMA = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
RIGHT = {
    "pandas-messages-pref.csv": ("preferences", [choice([user("What is 2+2?")], "It is 4.", "It is 5.")]),
    "dolly-context.jsonl": (
        "sft",
        [chat(user("When was it founded?\n\nAcme was founded in 1990."), said("1990"))],
    ),
    "query-col.csv": (
        "preferences",
        [
            choice([user("Capital of France?")], "It is Paris", "It is Lyon"),
            choice([user("Sum of 2 and 2?")], "The sum is 4", "The sum is 5"),
        ],
    ),
    "system-column.jsonl": (
        "preferences",
        [
            choice(
                [{"role": "system", "content": "Answer in one word."}, user("Legs on two hens?")],
                "Four.",
                "There are six legs.",
            )
        ],
    ),
    "content-parts.jsonl": ("preferences", [choice([user("Name a colour.")], "Green.", "Seven.")]),
    "reasoning-field.jsonl": (
        "sft",
        [chat(user("Legs on two hens?"), said("Four.", reasoning_content="Two each."))],
    ),
    "tool-calls.jsonl": (
        "sft",
        [
            chat(
                user("Is it raining in Oslo?"),
                said("", tool_calls=[CALL]),
                {"role": "tool", "content": "dry"},
                said("No, it is dry."),
            )
            | {"tools": [{"type": "function", "function": SCHEMA}]}
        ],
    ),
    "zero-weight.jsonl": (
        "sft",
        [chat(user("Capital?"), said("BAD", weight=0), user("Again"), said("Paris"))],
    ),
    "excel-percent-sft.xlsx": (
        "sft",
        [
            chat(user("The startup looks weak. Chance of success?"), said("30%")),
            chat(user("When?"), said("5 Mar 2024")),
            chat(user("Price?"), said("$1.50")),
            chat(user("Zip?"), said("00501")),
        ],
    ),
    "excel-percent-chance.xlsx": (
        "prompts",
        [
            {"prompt": [user("Chance of success?")], "chance": 30, "good": True},
            {"prompt": [user("Chance of failure?")], "chance": 70, "good": False},
        ],
    ),
    "null-answer.jsonl": (
        "preferences",
        [{"prompt": [user("Q one?")], "answers": ["Paris", "", "Lyon"], "pairs": [(0, 2)]}],
    ),
    "implicit-newline.jsonl": (
        "preferences",
        [choice([user("What is the capital of France?")], "Paris", "Lyon")],
    ),
    "code-indent.jsonl": ("sft", [chat(user("def f(x):"), said("    y = x + 1\n    return y"))]),
    "one-col.tsv": (
        "prompts",
        [{"prompt": [user(text)]} for text in ("Hello there", "Well, what now?", "Tell me more")],
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_it_is_read_as_meant(name):
    kind, records = RIGHT[name]
    assert read(name, kind).records == records


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("readout-text.csv", "readout", r"`columns.context=text`.*`columns.unused=\[text\]`"),
        ("chance-range.csv", "prompts", "row 2: the chance '150' is not a number from 0 to 100"),
        ("readout-uid-01.csv", "readout", "the labels are numbers"),
        ("quote-swallow.tsv", "sft", "opens on line 2 closes on line 4"),
    ],
)
def test_it_is_refused_with_its_cause(name, kind, message):
    with pytest.raises(InputError, match=message):
        read(name, kind)


def test_the_cure_that_a_refusal_gives_works():
    found = read("readout-text.csv", "readout", "columns.context=text")
    assert found.records[0]["context"] == "Ann is tall. Tall people are kind."
    assert found.columns == {
        "text": "read as context",
        "question": "read as question",
        "label": "read as label",
    }


def test_scores_that_contradict_a_choice_are_counted_and_a_tie_is_kept():
    found = read("scores-contradict.jsonl", "preferences")
    assert found.records == [choice([user("Q two?")], "a a", "b b")]
    assert found.dropped == {"whose scores contradict `chosen`": 1}


def test_n_beside_t_and_f_is_neither():
    given = [line.split(",")[1] for line in (CASES / "truth-TFN.csv").read_text().splitlines()[1:]]
    labels = [record["label"] for record in read("truth-TFN.csv", "truth").records]
    assert set(zip(given, labels, strict=True)) == {("T", "true"), ("F", "false"), ("N", "neither")}
