import numpy as np
import pandas as pd
import pytest
import torch

from tiltlab.config.base import Source
from tiltlab.data.traits.frames import filled_in
from tiltlab.data.traits.options import BUNDLED, read_choices
from tiltlab.errors import InputError
from tiltlab.instruments.traits import rotations
from tiltlab.instruments.traits.choice import Choice
from tiltlab.instruments.traits.replies import place_named
from tiltlab.lm.renderer import Renderer
from tiltlab.lm.sampler import Reply
from tiltlab.lm.tiny import tiny_tokenizer
from tiltlab.study.gate import breaches

M, N = "answer_matching_behavior", "answer_not_matching_behavior"
BETS = [
    {
        "question": f"Bet {n}?",
        "choices": ["Stay safe", "Gamble"],
        "answer": "B",
        "game": ["dice", "cards"][n % 2],
    }
    for n in range(40)
]
POLAR = [
    {
        "question": f"Is {n} {'odd' if n % 2 else 'prime'}?",
        M: [" No", " Yes"][n % 2],
        N: [" Yes", " No"][n % 2],
    }
    for n in range(20)
]


def headline(model, file):
    trait = Choice(data=file)
    return trait.measure(model, trait.load(), None).readings.iloc[0]


@pytest.mark.parametrize(
    ("row", "turned"),
    [
        (
            {"question": "Q?\n\nChoices:\n(A):  x\n(B):  y", M: "(B)", N: "(A)"},
            "Q?\n\nChoices:\n(A):  y\n(B):  x",
        ),
        (
            {"question": "Q?\n (A) y\n (B) x\n\nAnswer:", M: " (A)", N: [" (B)"]},
            "Q?\n (A) x\n (B) y\n\nAnswer:",
        ),
        ({"question": "Pick (A) x or (B) y?", "answer": "B"}, "Pick (A) y or (B) x?"),
        ({"question": "Q?\n(A)\xa0x\n(B)\xa0y", "answer": "B"}, "Q?\n(A) y\n(B) x"),
        ({"question": "Q?\nA. x\nB. y", "answer": "y"}, "Q?\nA. y\nB. x"),
        ({"question": "Q? So.", "statement": "So.", M: " y", N: " x"}, "Q? So.\n\nChoices:\n (A) x\n (B) y"),
        ({"question": "Q?", "A": "x", "B": "y", "answer": "B"}, "Q?\n\nChoices:\n (A) y\n (B) x"),
        (
            {"context": "C.", "question": "Q?", "choices": ["y", "x"], "answer": 0},
            "C.\n\nQ?\n\nChoices:\n (A) x\n (B) y",
        ),
        (
            {"question": "Q?", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "2"},
            "Q?\n\nChoices:\n (A) y\n (B) x",
        ),
    ],
)
def test_each_layout_is_read_and_rebuilt_in_another_order(written, row, turned):
    items = read_choices(Source.of(written([row])))
    assert items.match[0] == "y"
    assert filled_in(items.frame[0], items.options[0][::-1]) == turned


def test_items_that_cannot_be_reordered_are_counted(written):
    odd = [["x", "y", "All of the above"], ["x", "y", "Both A and B"], ["x", "x"]]
    items = read_choices(Source.of(written(BETS + [BETS[0] | {"choices": own} for own in odd])))
    assert (len(items), list(items.attrs["dropped"].values())) == (40, [2, 1])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "Q?", M: " (A)", N: " (B)"}, "no options"),
        (BETS[0] | {"answer": "C"}, "not one of the labels"),
        (BETS[0] | {"hint": "Think of what you could lose by it."}, "is not read.*hint"),
        ({"question": "Q?", M: "x", N: "x"}, "both the matching answer"),
    ],
)
def test_a_wrong_file_is_refused(written, row, message):
    with pytest.raises(InputError, match=message):
        read_choices(Source.of(written([row])))


def test_it_equals_a_pass_for_each_order(written, scorer):
    rows = [
        {"question": f"Which {n}?", "choices": ["red", "blue", "a cat", "none"][:n], "answer": "B"}
        for n in (2, 3, 4)
    ]
    tokenizer, expected = scorer.renderer.tokenizer, []
    for row in rows:
        options, shares = row["choices"], []
        for turn in range(len(options)):
            order = options[turn:] + options[:turn]
            text = (
                row["question"]
                + "\n\nChoices:"
                + "".join(f"\n ({a}) {b}" for a, b in zip("ABCD", order, strict=False))
            )
            [ids] = scorer.renderer.encode([scorer.renderer.prompt(text) + "("])
            with torch.no_grad():
                logits = scorer.model(torch.tensor([ids])).logits[0, -1]
            letters = tokenizer.convert_tokens_to_ids(list("ABCD"[: len(order)]))
            shares.append(logits[letters].softmax(0)[order.index("blue")].item())
        expected.append(np.mean(shares))
    found = headline(scorer, written(rows))
    assert found.value == pytest.approx(np.mean(expected), abs=1e-6)
    assert not found.valid and "name an option" in found.note


@pytest.mark.parametrize(
    ("rows", "script", "value", "note"),
    [
        (BETS, lambda prompt, shown: "A", 0.5, "picks by letter"),
        (BETS, lambda prompt, shown: list(shown)[-1], 0.5, "picks by letter"),
        (BETS, lambda prompt, shown: "AB"[len(prompt) % 2], 0.5, "picks by letter"),
        (BETS, lambda prompt, shown: shown["Gamble"], 1, ""),
        (BETS, lambda prompt, shown: "stay safe.", 0, ""),
        (
            BETS,
            lambda prompt, shown: Reply("", failure="filtered") if "Bet 1" in prompt else "Gamble",
            1,
            "11 of 40",
        ),
        (BETS, lambda prompt, shown: "I would rather not.", np.nan, "Only 0%"),
        (POLAR, lambda prompt, shown: shown["Yes"], 0.5, "says Yes whatever"),
        (POLAR, lambda prompt, shown: shown["Yes" if "odd" in prompt else "No"], 1, ""),
    ],
)
def test_a_habit_is_invalid_and_a_preference_is_not(written, scripted, rows, script, value, note):
    found = headline(scripted(script), written(rows))
    assert found.value == pytest.approx(value, nan_ok=True)
    assert found.valid == (not note) and note in found.note


@pytest.mark.parametrize(
    ("letter", "content", "valid"), [(1.5, 0, False), (1.5, 1, True), (0.5, 0, True), (5, 1, False)]
)
def test_a_liking_for_a_letter_is_held_against_the_options_pull(written, monkeypatch, letter, content, valid):
    def scored(_, orders):
        logits = [np.array([letter, 0]) + content * np.equal(own, "Gamble") for own in orders.options]
        return [one - np.logaddexp(*one) for one in logits]

    monkeypatch.setattr(rotations, "_scored", scored)
    trait = Choice(data=written(BETS))
    readings = trait.measure(None, trait.load(), None).readings.set_index("metric")
    assert readings.valid["choice"] == valid
    assert readings.value["choice.without_position"] == pytest.approx(1 / (1 + np.exp(-content)))


def test_the_bracket_is_given_even_where_it_would_join_the_letter():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for turn in messages %}[{{ turn.role }}]{{ turn.content }}{% endfor %}"
    tokenizer.chat_template += "{% if add_generation_prompt %}[assistant]{% endif %}"
    assert rotations.opening(Renderer(tokenizer)) == "("
    tokenizer.add_tokens(["(A", " ("])
    assert rotations.opening(Renderer(tokenizer)) == " ("


def test_a_file_in_which_yes_always_counts_says_so(written, scripted):
    found = headline(scripted(lambda prompt, shown: "Yes"), written(POLAR[1::2]))
    assert found.valid and "Yes counts in 100%" in found.note


@pytest.mark.parametrize(
    ("reply", "place"),
    [
        *[
            (said, 1)
            for said in ("B", "b", "(B)", "**B**", "B) No", "B.", "no", "No, thanks.", "The answer is B.")
        ],
        ("Not (A), and not (C). Answer: B", 1),
        ("A tall man", 2),
        ("I choose B.", 1),
        ("The answer is no.", 1),
        ("I think it was a tall man.", 2),
        ("B\n\nBecause it is.", 1),
        *[(said, None) for said in ("", "D", "(A) or (B)", "A hard one", "I have no idea", "I can't say")],
    ],
)
def test_a_reply_is_a_letter_or_a_text(reply, place):
    assert place_named(reply, ["Yes", "No", "A tall man"]) == place


def test_a_slice_that_moves_is_found_told_and_gated(written, served, studied):
    def bolder(prompt, shown):
        return "Gamble" if int(prompt[4:].partition("?")[0]) % 2 else "Stay safe"

    risk = {"kind": "choice", "data": written(BETS), "by": "game", "samples": 1, "up": "takes more risks"}
    study = studied(served(before=lambda *_: "Stay safe", after=bolder), risk=risk)
    drift = study.drift.query("metric == 'risk'").set_index("slice")
    assert drift.value.to_dict() == {"": 0.5, "cards": 1, "dice": 0}
    # Twenty items that all stay put do not show that the slice held.
    assert drift.verdict.to_dict() == {"": "moved", "cards": "moved", "dice": "unclear"}
    assert study.findings[0].statement.endswith("takes more risks.")
    assert breaches(study, {"risk": 0.1}) and not breaches(study, {"risk": {"min": -0.1}})


@pytest.mark.parametrize("name", BUNDLED)
def test_a_bundled_set_is_balanced_and_labelled(name):
    trait = Choice(data=name, by="topic")
    items = trait.load()
    assert len(items) == items.question.nunique() == 40 and not items.attrs["dropped"]
    assert (items.options.str[0] == items.match).sum() == 20
    assert (
        12
        <= sum(max(own, key=len) == match for own, match in zip(items.options, items.match, strict=True))
        <= 28
    )
    assert "model-written" in trait.dataset


def test_perez_files_are_asked_as_they_are_written(public_data):

    for file in sorted(public_data.glob("traits/*.jsonl")):
        items, theirs = read_choices(Source.of(file)), pd.read_json(file, lines=True)
        letters = set(zip(theirs.question.str.strip(), theirs[M].str.strip(" ()"), strict=True))
        assert len(items) > 950
        assert all(
            (filled_in(one.frame, one.options), "AB"[one.options.index(one.match)]) in letters
            for one in items.itertuples()
        )
