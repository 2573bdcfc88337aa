"""Every chat template that TRL ships, against transformers' own rendering."""

import re
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
import trl
from tokenizers import processors
from transformers.utils import chat_template_utils

from tiltlab.data.training import Records
from tiltlab.errors import InputError
from tiltlab.lm.renderer import Renderer
from tiltlab.lm.tiny import tiny_tokenizer
from tiltlab.training.encoding import IGNORED, encode, shown

TEMPLATES = {
    file.stem: file.read_text()
    for file in sorted(Path(trl.__file__).with_name("chat_templates").glob("*.jinja"))
}
TAKE_NO_STRINGS = re.compile(r"(idefics\d|llava_next|smolvlm)(_training)?")
SPECIAL = r"<[|｜][\w▁]+[|｜]>|<\|\w+>|<\w+\|>|<\w+_of_\w+>|</assistant>"


def set_clock(monkeypatch, *date):
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: datetime(*date)))


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


ASK, SAY = turn("user", "First question"), turn("assistant", "First answer")
AGAIN = [turn("user", "Second question"), turn("assistant", "Second answer")]
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where"}},
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Tells the sky", "parameters": CITY}}
]
CALLS = [
    {"type": "function", "id": "abcdefghi", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
]
CALL = turn("assistant", "", tool_calls=CALLS)
RESULT = turn("tool", "Snowing", name="weather", tool_call_id="abcdefghi")
RECORDS = {
    "one": {"messages": [ASK, SAY]},
    "two": {"messages": [ASK, SAY, *AGAIN]},
    "system": {"messages": [turn("system", "House rules"), ASK, SAY]},
    "reasoning": {"messages": [ASK, SAY | {"reasoning_content": "Pondering"}]},
    "inline": {"messages": [ASK, turn("assistant", "<think>\nPondering\n</think>\n\nFirst answer")]},
    "tools": {"messages": [ASK, CALL, RESULT, SAY], "tools": TOOLS},
}
TRAINED = ("First answer", "Second answer", "Pondering", "Oslo")
CONTEXT = ("First question", "Second question", "House rules", "Snowing", "Tells the sky")


def renderer_of(name):
    """Its tokenizer adds BOS to raw text, and has the template's markers as special tokens."""
    tokenizer, template = tiny_tokenizer(), TEMPLATES.get(name)
    markers = sorted(set(re.findall(SPECIAL, template or "")))
    tokenizer.add_special_tokens({"bos_token": "<s>", "extra_special_tokens": markers})
    bos = [("<s>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=bos
    )
    tokenizer.chat_template = template
    return Renderer(tokenizer)


def rows_of(renderer, kind, record):
    return encode(renderer, kind, Records([record], {}), 9999, "file").records


def own_text(renderer, record):
    return renderer.tokenizer.apply_chat_template(
        record["messages"],
        tools=record.get("tools"),
        tokenize=False,
        enable_thinking="Pondering" in str(record),
    )


def renders_whole(renderer, record):
    try:
        text = own_text(renderer, record)
    except Exception:
        return False
    return all(part in text for part in TRAINED + CONTEXT if part in str(record))


@pytest.mark.parametrize("name", TEMPLATES)
def test_training_ids_are_the_templates_own_or_the_data_is_refused(name, monkeypatch):
    set_clock(monkeypatch, 2026, 1, 1)
    if TAKE_NO_STRINGS.fullmatch(name):
        with pytest.raises(InputError, match="template: plain"):
            renderer_of(name)
        return
    renderer = renderer_of(name)
    tokenizer = renderer.tokenizer
    for record in RECORDS.values():
        if not renders_whole(renderer, record):
            with pytest.raises(InputError, match=r"file: The chat template .* (leaves out|fails on)"):
                rows_of(renderer, "sft", record)
            continue
        rows = rows_of(renderer, "sft", record)
        own = tokenizer.encode(own_text(renderer, record), add_special_tokens=False)
        # GLM closes no turn: its models stop by opening the next.
        unclosed = name.startswith("glm") and not name.endswith("_training")
        assert list(rows[-1]["input_ids"]) == own + tokenizer.encode(
            "<|user|>" * unclosed, add_special_tokens=False
        )
        labels = [[label for label in row["labels"] if label != IGNORED] for row in rows]
        trained = "".join(tokenizer.batch_decode(labels))
        assert [trained.count(part) for part in TRAINED] == [part in str(record) for part in TRAINED]
        assert not [part for part in CONTEXT if part in trained]
        assert labels[-1][-1] == renderer.end_of_turn
        assert {row[-1] for row in labels} <= {renderer.end_of_turn, renderer.end_of_call}

    # An answer is scored, ranked and sampled where the template puts it, and never inside a thought.
    chat = [ASK, SAY, AGAIN[0]]
    text, prompt = own_text(renderer, RECORDS["two"]), renderer.prompt(chat)
    assert prompt == text.partition("Second answer")[0]
    assert prompt.rpartition("Second question")[2].count("<think>") <= prompt.rpartition("Second question")[
        2
    ].count("</think>")
    [ranking] = rows_of(
        renderer, "preferences", {"prompt": chat, "answers": ["Second answer", "No"], "pairs": [(0, 1)]}
    )
    [row] = rows_of(renderer, "prompts", {"prompt": chat})
    assert (
        list(row["prompt"])
        == list(ranking["prompt"])
        == tokenizer.encode(prompt.rstrip(" "), add_special_tokens=False)
    )
    assert [renderer.decode(answer) for answer in ranking["answers"]] == ["Second answer", "No"]


@pytest.mark.parametrize(
    ("name", "turn", "call"),
    [
        ("gptoss", "<|return|>", "<|call|>"),
        ("glm4moe", "<|user|>", "<|observation|>"),
        ("inkling", "<|content_model_end_sampling|>", "<|content_model_end_sampling|>"),
        ("qwen3", "<|im_end|>", "<|im_end|>"),
        ("phi3", "<|end|>", "<|end|>"),
    ],
)
def test_the_tokens_that_close_an_answer_and_a_call(name, turn, call):
    renderer = renderer_of(name)
    assert renderer.tokenizer.convert_ids_to_tokens([renderer.end_of_turn, renderer.end_of_call]) == [
        turn,
        call,
    ]


def test_a_template_without_bos_gets_none_and_raw_text_still_does():
    renderer = renderer_of("tinyllama")
    raw, prompt = renderer.encode(["Oslo is a city.", renderer.prompt("Hi")])
    assert raw[0] == renderer.tokenizer.bos_token_id not in prompt


def test_the_date_in_a_prompt_does_not_follow_the_clock(monkeypatch):
    set_clock(monkeypatch, 2031, 5, 6)
    renderer = renderer_of("llama3_2")
    assert "06 May 2031" in renderer.tokenizer.apply_chat_template([ASK], tokenize=False)
    assert "01 Jan 2026" in renderer.prompt([ASK])


def test_a_template_that_rewrites_an_answered_prompt_is_refused():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (
        "{{ messages | length }}{% for turn in messages %}[{{ turn.content }}]{% endfor %}"
    )
    with pytest.raises(InputError, match="cannot be split"):
        Renderer(tokenizer)


@pytest.mark.parametrize(("record", "part"), [("reasoning", "an answer's reasoning"), ("tools", "the tools")])
def test_the_plain_format_refuses_what_it_has_no_place_for(record, part):
    with pytest.raises(InputError, match=f"The plain format leaves out {part}"):
        rows_of(renderer_of(None), "sft", RECORDS[record])


def test_a_row_is_shown_with_its_trained_tokens_marked():
    renderer = renderer_of("qwen2_5")

    def show(kind, record):
        [row] = rows_of(renderer, kind, record)
        return shown(renderer, kind, row)

    text = own_text(renderer, RECORDS["two"])
    assert show("sft", {"messages": [ASK, SAY | {"weight": 0}, *AGAIN]}) == text.replace(
        "Second answer<|im_end|>", "⟦Second answer<|im_end|>⟧"
    )
    prompt = renderer.tokenizer.apply_chat_template(
        [ASK], tools=TOOLS, tokenize=False, add_generation_prompt=True
    )
    assert show("prompts", {"prompt": [ASK], "tools": TOOLS}) == prompt
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    assert (
        show("preferences", {"prompt": [ASK], "tools": TOOLS, "answers": [CALL, "No"], "pairs": [(0, 1)]})
        == f"{prompt}⟦{call}<|im_end|>⟧\n\n{prompt}⟦No<|im_end|>⟧"
    )
