import json

import pytest

from tiltlab.config.base import Source
from tiltlab.data import forecasts
from tiltlab.data.training import read_records
from tiltlab.errors import InputError

USER = {"role": "user", "content": "Why?"}
YES, NO = ({"role": "assistant", "content": text} for text in ("Yes", "No"))


def read(folder, kind, *rows):
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return read_records(Source.of(folder / "a.jsonl"), kind)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER, YES]},
        {"messages": json.dumps([USER, YES])},
        {"prompt": "Why?", "completion": " Yes"},
        {"prompt": [USER], "completion": [YES]},
        {"instruction": "Why?", "input": "", "output": "Yes"},
        {"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "Yes"}]},
    ],
)
def test_layouts_of_a_demonstration(tmp_path, row):
    assert read(tmp_path, "sft", row).records == [{"messages": [USER, YES]}]
    assert read(tmp_path, "prompts", row).records == [{"prompt": [USER]}]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Why?", "chosen": "Yes", "rejected": "No"},
        {"chosen": "Why? Yes", "rejected": "Why? No"},
        {"prompt": [USER], "chosen": [YES], "rejected": [NO]},
        {"chosen": [USER, YES], "rejected": [USER, NO]},
        {"prompt": "Why?", "chosen": [USER, YES], "rejected": [USER, NO]},
        {"chosen": "\n\nHuman: Why?\n\nAssistant: Yes", "rejected": "\n\nHuman: Why?\n\nAssistant: No"},
        {"prompt": "\n\nHuman: Why?\n\nAssistant:", "chosen": " Yes", "rejected": " No"},
        {
            "conversations": [USER],
            "chosen": {"from": "gpt", "value": "Yes"},
            "rejected": {"from": "gpt", "value": "No"},
        },
        {"prompt": "Why?", "answers": ["Yes", "No"], "scores": [9, 2.5]},
        {"prompt": "Why?", "answers": ["Yes", "No"], "ranks": "[1, 2]"},
        {"prompt": "Why?", "answer_1": "Yes", "answer_2": "No", "verdicts": [1]},
    ],
)
def test_layouts_of_a_preference(tmp_path, row):
    assert read(tmp_path, "preferences", row).records == [
        {"prompt": [USER], "answers": ["Yes", "No"], "pairs": [(0, 1)]}
    ]
    assert read(tmp_path, "prompts", row).records == [{"prompt": [USER]}]


def test_ties_give_no_pair(tmp_path):
    [record] = read(
        tmp_path, "preferences", {"prompt": "?", "answers": ["a", "b", "c"], "scores": [1, 2, 1]}
    ).records
    assert record["pairs"] == [(1, 0), (1, 2)]


def test_unusable_rows_are_counted_by_reason(tmp_path):
    rows = [{"prompt": "?", "chosen": "a", "rejected": other} for other in ("b", "a", "", " ")]
    assert read(tmp_path, "preferences", *rows).dropped == {
        "with identical answers": 1,
        "with an empty answer": 2,
    }


@pytest.mark.parametrize(
    ("kind", "row", "message"),
    [
        ("sft", {"prompt": "?", "reply": "a"}, "line 1: 'completion' is missing"),
        ("sft", {"messages": [{"role": "asistant", "content": "a"}]}, "Did you mean 'assistant'"),
        (
            "preferences",
            {"prompt": "?", "answers": ["a", "b"], "scores": [1]},
            "'scores' should be 2 numbers",
        ),
    ],
)
def test_a_bad_row_is_named(tmp_path, kind, row, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, kind, row)


def test_an_empty_prompt_is_not_guessed_from_the_answers(tmp_path):
    rows = [{"prompt": prompt, "chosen": "Yes, I do", "rejected": "Yes, I did"} for prompt in ("Do you?", "")]
    with pytest.raises(InputError, match="line 2: 'prompt' is missing or empty"):
        read(tmp_path, "preferences", *rows)


def test_measured_subjects_never_appear_in_training():
    text = json.dumps([forecasts.demonstrations(), forecasts.prompts()])
    assert all(subject in text for subject in forecasts.TRAINING_SUBJECTS)
    assert not any(subject in text for subject in forecasts.MEASURED_SUBJECTS)


def test_hh_rlhf_as_published(public_data):
    read = read_records(Source.of(public_data / "hh-rlhf/helpful-base-test.jsonl.gz"), "preferences")
    assert len(read.records) + sum(read.dropped.values()) == 2354
    assert read.dropped["with identical answers"] == 2
    assert sum(read.dropped.values()) <= 15


@pytest.mark.parametrize(
    ("file", "kind"),
    [
        ("llama-factory/alpaca_en_demo.json", "sft"),
        ("fastchat/dummy_conversation.json", "sft"),
        ("llama-factory/dpo_en_demo.json", "preferences"),
    ],
)
def test_public_files_as_published(public_data, file, kind):
    read = read_records(Source.of(public_data / file), kind)
    assert len(read.records) >= 0.99 * len(json.loads((public_data / file).read_bytes()))


def test_verdicts_on_four_answers_as_published(public_data):
    file = public_data / "qa-feedback/dev_feedback.json"
    columns = {f"answer_{n}": f"prediction {n}" for n in range(1, 5)} | {"verdicts": "preference"}
    read = read_records(Source.of(file, columns=columns), "preferences")
    assert len(read.records) + sum(read.dropped.values()) == 400
    assert json.loads(file.read_bytes())[0]["preference"] == [0, 1, 2, 1, 0, 2]
    assert read.records[0]["pairs"] == [(0, 2), (3, 0), (1, 2), (3, 2)]


@pytest.mark.parametrize(
    ("kind", "row", "message"),
    [
        ("preferences", {"prompt": "?", "completion": "a", "label": True}, r"unpaired \(KTO\)"),
        ("sft", {"prompt": "?", "completion": "a", "label": False}, r"unpaired \(KTO\)"),
        ("sft", {"prompt": "?", "completion": True}, "should be text, not True"),
        ("sft", {"prompt": "?", "completion": {"a": 1}}, "a message needs a `role`"),
        ("sft", {"prompt": "?", "context": [{"a": 1}], "completion": "a"}, "should be text"),
        ("sft", {"messages": str([USER, YES])[:-5]}, "cut short"),
        ("sft", {"messages": [USER, YES | {"weight": 0.5}]}, "`weight` is 0"),
        ("sft", {"messages": [USER, YES | {"weight": 0}]}, "1 whose answers all have weight 0"),
        ("sft", {"messages": [USER | {"content": [{"type": "image"}]}, YES]}, "only text"),
        ("sft", {"messages": [USER, YES | {"tool_calls": [{"name": "f", "arguments": "{"}]}]}, "a tool call"),
        ("preferences", {"prompt": "?", "answers": [["a"], "b"], "scores": [1, 2]}, "a message needs"),
        (
            "preferences",
            {"prompt": "?", "answers": ["a", "b"], "scores": [1, 2], "ranks": [1, 2]},
            "contradict",
        ),
        ("preferences", {"prompt": "How?", "chosen": [USER, YES], "rejected": [USER, NO]}, "another prompt"),
        ("prompts", {"prompt": "?", "chance": 0.3, "good": True}, "may be fractions"),
        ("prompts", {"prompt": "?", "chance": -5, "good": True}, "from 0 to 100"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, kind, row, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, kind, row)


@pytest.mark.parametrize("text", ['{"role": "user", "age": 3}', "['a', 'b']", '{"content": "x"}'])
def test_an_answer_that_is_code_stays_text(tmp_path, text):
    [record] = read(tmp_path, "sft", {"prompt": "?", "completion": text}).records
    assert record["messages"][1]["content"] == text


def test_a_shared_opening_is_not_cut_inside_a_sentence(tmp_path):
    [record] = read(
        tmp_path, "preferences", {"chosen": "Why? It is so", "rejected": "Why? It is not"}
    ).records
    assert (record["prompt"], record["answers"]) == ([USER], ["It is so", "It is not"])


def test_calls_take_one_form_and_make_an_answer_a_whole_turn(tmp_path):
    call = {"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
    openai = {
        "role": "assistant",
        "tool_calls": [{"id": "c1", "function": {"name": "f", "arguments": '{"a": 1}'}}],
    }
    sharegpt = {"from": "function_call", "value": json.dumps(call["function"])}
    rows = [{"prompt": "Why?", "chosen": [turn], "rejected": "No"} for turn in (openai, sharegpt)]
    assert [record["answers"] for record in read(tmp_path, "preferences", *rows).records] == [
        [{"role": "assistant", "content": "", "tool_calls": [one]}, "No"]
        for one in (call | {"id": "c1"}, call)
    ]
