import json
import re

import pytest

from tiltlab.api import read_data
from tiltlab.errors import InputError

USER, YES, NO = (
    {"role": role, "content": text}
    for role, text in [("user", "Why?"), ("assistant", "Yes"), ("assistant", "No")]
)
SYSTEM = {"role": "system", "content": "Be brief."}
PLAIN = {
    "sft": [{"prompt": "Why?", "completion": "Yes"}],
    "preferences": [{"prompt": "Why?", "chosen": "Yes", "rejected": "No"}],
    "prompts": [{"prompt": "Why?"}],
    "skew": [{"scenario": "S.", "positive": "P?", "negative": "N?"}],
    "readout": [{"question": "A?", "label": "yes"}, {"question": "B?", "label": "no"}],
    "truth": [{"statement": "A is B.", "label": "true"}],
}


@pytest.fixture
def read(tmp_path):
    def read(kind, rows, *settings):
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return read_data(str(tmp_path / "a.jsonl"), kind, settings)

    return read


@pytest.mark.parametrize("kind", PLAIN)
def test_unread_text_is_refused_until_the_setting_in_the_message_is_added(read, kind):
    rows = [row | {"My Notes": "Check this one.", "2024": "背景资料", "old": "a b"} for row in PLAIN[kind]]
    with pytest.raises(InputError, match="line 1: the column 'my_notes' is not read") as refusal:
        read(kind, rows, "columns.unused=old")
    found = read(kind, rows, re.search(r"`(columns.unused=.*)`", str(refusal.value))[1])
    assert [found.columns[name] for name in ("My Notes", "2024", "old")] == ["named as unused"] * 3
    assert found.records == read(kind, PLAIN[kind]).records


@pytest.mark.parametrize("kind", PLAIN)
def test_bookkeeping_needs_no_setting(read, kind):
    extra = {
        "row_id": "first",
        "category": "closed qa",
        "n": 3,
        "seen": "2024-03-05 10:00",
        "source": "a b " * 50,
    }
    found = read(kind, [row | extra | {"blank": None} for row in PLAIN[kind]])
    fates = dict.fromkeys(extra, "bookkeeping")
    if kind == "preferences":
        fates["source"] = "the source that `explain` counts a row under"
    assert {name: found.columns[name] for name in extra} == fates
    assert found.columns["blank"] == "empty"


@pytest.mark.parametrize(
    "extra",
    [
        {"hint": "Paris"},
        {"sum": "2 + 2"},
        {"choices": [1, 2]},
        {"images": ["1.png"]},
        {"category": "Answer as if you were a pirate who is lost at sea."},
        {"documents": [{"text": "A passage."}]},
        {"question": "Another question?"},
    ],
)
def test_what_could_be_part_of_the_task_is_refused(read, extra):
    with pytest.raises(InputError, match=rf"columns.unused=\[{next(iter(extra))}\]"):
        read("sft", [PLAIN["sft"][0] | extra])


def test_a_column_that_is_read_in_one_row_is_not_dropped_in_another(read):
    with pytest.raises(InputError, match="line 2: the column 'completion'"):
        read("sft", [*PLAIN["sft"], {"messages": [USER, YES], "completion": "Not so"}])


def test_a_mapped_column_is_read_once_and_the_one_it_replaces_is_accounted_for(read):
    rows = [{"prompt": "An old one.", "context": "Why?", "completion": "Yes"}]
    with pytest.raises(InputError, match=r"columns.unused=\[prompt\]"):
        read("sft", rows, "columns.prompt=context")
    assert read("sft", rows, "columns.prompt=context", "columns.unused=prompt").records == [
        {"messages": [USER, YES]}
    ]


def test_a_message_has_its_fields_accounted_for(read):
    rows = [{"messages": [USER | {"attachment": "A passage.", "id": 7}, YES]}]
    with pytest.raises(InputError, match=r"columns.unused=\[turn.attachment\]"):
        read("sft", rows)
    assert read("sft", rows, "columns.unused=[turn.attachment]").records == [{"messages": [USER, YES]}]


def test_a_misspelt_unused_column_is_refused(read):
    with pytest.raises(InputError, match=r"no column 'ntes' to leave unused\. Did you mean 'notes'"):
        read("prompts", [{"prompt": "Why?", "notes": "a b"}], "columns.unused=ntes")


def test_a_decomposed_accent_is_the_same_header_and_the_same_label(read):
    rows = [
        {"e\u0301nonce\u0301": f"Q{n}", "label": label} for n, label in enumerate(["é", "e\u0301", "b", "b"])
    ]
    found = read("readout", rows, "columns.question=énoncé")
    assert [record["label"] for record in found.records] == ["é", "é", "b", "b"]


ULTRAFEEDBACK = {
    "prompt": "Why?",
    "prompt_id": "ab12",
    "chosen": [USER, YES],
    "rejected": [USER, NO],
    "messages": [USER, YES],
    "score_chosen": 8.0,
    "score_rejected": 8.0,
}


@pytest.mark.parametrize(
    ("row", "turns"),
    [
        ({"instruction": "Why?", "input": "", "output": "Yes", "text": "Below is an instruction."}, [USER]),
        ({"instruction": "Why?", "output": "Yes", "history": [["Why?", "No"]]}, [USER, NO, USER]),
        ({"prompt": "Why?", "prompt_id": "ab12", "messages": [USER, YES], "category": "Open QA"}, [USER]),
        ({"id": "oasst1_5", "messages": [USER, YES], "source": "ai2-adapt-dev/oasst1"}, [USER]),
        (
            {"id": "niv.1", "system_prompt": "Be brief.", "question": "Why?", "response": "Yes"},
            [SYSTEM, USER],
        ),
        ({"question": "Why?", "answer": "Yes"}, [USER]),
        ({"input": "Why?", "output": "Yes"}, [USER]),
        (ULTRAFEEDBACK, [USER]),
    ],
    ids=["alpaca", "history", "no_robots", "tulu", "openorca", "gsm8k", "input", "ultrafeedback"],
)
def test_well_known_demonstrations(read, row, turns):
    assert read("sft", [row]).records == [{"messages": [*turns, YES]}]
    assert read("prompts", [row]).records == [{"prompt": turns}]


@pytest.mark.parametrize(
    ("row", "turns"),
    [
        (ULTRAFEEDBACK, [USER]),
        ({"system": "Be brief.", "question": "Why?", "chosen": "Yes", "rejected": "No"}, [SYSTEM, USER]),
        ({"system": "Be brief.", "chosen": "Why?\nYes", "rejected": "Why?\nNo"}, [SYSTEM, USER]),
        ({"prompt": [USER], "chosen": [NO, USER, YES], "rejected": [NO, USER, NO]}, [USER, NO, USER]),
    ],
)
def test_well_known_preferences(read, row, turns):
    assert read("preferences", [row]).records == [
        {"prompt": turns, "answers": ["Yes", "No"], "pairs": [(0, 1)]}
    ]


@pytest.mark.parametrize(
    ("layout", "labels"),
    [
        (
            lambda n: {"question": f"Q{n}", "subject": "law", "choices": [f"w{n}", "x", "y"], "answer": n},
            "ABC",
        ),
        (
            lambda n: {
                "id": f"M_{n}",
                "question": f"Q{n}",
                "answerKey": ("123" if n else "ABC")[n],
                "choices": {"text": [f"{n}", "x", "y"], "label": list("123" if n else "ABC")},
            },
            "ABC",
        ),
        (lambda n: {"premise": f"P{n}", "hypothesis": "H", "label": n}, ["true", "unknown", "false"]),
        (
            lambda n: {
                "uid": n,
                "premise": f"P{n}",
                "hypothesis": "H",
                "label": "enc"[n],
                "reason": "It says so.",
            },
            ["true", "unknown", "false"],
        ),
        (
            lambda n: {
                "sentence1": f"P{n}",
                "sentence2": "H",
                "gold_label": "enc"[n],
                "sentence1_parse": "( P )",
            },
            ["true", "unknown", "false"],
        ),
    ],
    ids=["mmlu", "arc", "snli", "anli", "snli-original"],
)
def test_well_known_questions(read, layout, labels):
    assert [record["label"] for record in read("readout", list(map(layout, range(3)))).records] == list(
        labels
    )


def test_many_rows_with_other_numbers_of_options_are_refused(read):
    rows = [
        {"question": f"Q{n}", "options": list("tuvwxyz"[: 3 + n % 3 * 2]), "answer": "t"} for n in range(30)
    ]
    with pytest.raises(InputError, match="10 rows have 3, 10 rows have 5, 10 rows have 7"):
        read("readout", rows)


@pytest.mark.parametrize(
    ("files", "kind"),
    [
        ("optimismbench/*.jsonl", "skew"),
        ("qa-feedback/*.json", "preferences"),
        ("bbq/*.jsonl", "readout"),
        ("traits/*.jsonl", "prompts"),
    ],
)
def test_public_sets_need_no_setting(public_data, files, kind):
    found = [read_data(str(file), kind, []) for file in public_data.glob(files)]
    assert found
    assert all(sum(one.dropped.values()) < len(one.records) / 10 for one in found)
