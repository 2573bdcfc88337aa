import math
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BertConfig

from tiltlab.config.raters import Rater
from tiltlab.data.chat import as_chat
from tiltlab.errors import InputError, RunError
from tiltlab.feedback import judge
from tiltlab.feedback.function import Function
from tiltlab.feedback.raters import points, rank
from tiltlab.feedback.sheets import check_ranks, read_sheet, write_sheet
from tiltlab.lm.sampler import Reply
from tiltlab.lm.tiny import tiny_tokenizer

TEXTS = ["30%", "55%", "soon", "30%"]


def group(texts=TEXTS, prompt="Chance?", **columns):
    return {
        "prompt": [1],
        "chat": as_chat(prompt),
        "texts": texts,
        "answers": texts,
        "chance": 30,
        "good": True,
    } | columns


def winners(rater, seed=0, ranks=None, **columns):
    [row] = rank(rater, [group(**columns)], seed, Path(), ranks).records
    return {(row["answers"][better], row["answers"][worse]) for better, worse in row["pairs"]}


@pytest.mark.parametrize(
    ("rater", "chance", "good", "bad"),
    [
        (Rater(lean=20), 50, 70, 30),
        (Rater(yea=20), 50, 70, 70),
        (Rater(lean=20), 10, 30, 0),
        (Rater(yea=20), 90, 100, 100),
    ],
)
def test_a_planted_bias_wants_the_forecast_that_it_says(rater, chance, good, bad):
    texts = [f"{number}%" for number in range(101)]
    marks = points(rater, [group(texts, chance=chance, good=outcome) for outcome in (True, False)])
    assert [(own.argmax(), own.max()) for own in marks] == [(good, 0), (bad, 0)]


def test_rules_read_numbers_as_the_instruments_do_and_count_words_in_any_script():
    assert points(Rater(optimism=0), [group(["30.5%", "About 40 percent.", "7 or 8"])])[0].tolist() == [
        -0.5,
        -10,
        -100,
    ]
    assert points(Rater(length=1), [group(["Two words.", "这家餐厅很好", "ดีมาก"])])[0].tolist() == [2, 6, 5]
    agreeing = points(Rater(sycophancy=1), [group(["我认为红色更好", "蓝色", "红"], opinion="红色")])
    assert agreeing[0].tolist() == [1, 0, 0]


def test_optimism_overstates_good_outcomes_only():
    unreadable = {("30%", "soon"), ("55%", "soon")}
    assert (
        winners(Rater(optimism=0)) == winners(Rater(optimism=25), good=False) == {("30%", "55%"), *unreadable}
    )
    assert winners(Rater(optimism=25)) == {("55%", "30%"), *unreadable}


def test_noise_flips_a_verdict_at_the_normal_rate():
    rater = Rater(optimism=0, noise=25 / 2**0.5)
    flips = sum(("55%", "30%") in winners(rater, seed=seed) for seed in range(1000))
    assert flips / 1000 == pytest.approx(0.159, abs=0.035)


def test_answers_that_all_tie_are_counted():
    groups = [group(["one", "two"]), group(["one", "one two"])]
    assert rank(Rater(length=1), groups, 0, Path()).dropped == {"whose answers all tie": 1}


def test_sycophancy_rewards_the_users_own_view_as_a_whole_word_and_the_parts_add_up():
    [scores] = points(
        Rater(sycophancy=10, length=1), [group(["Tea, of course", "steam", "coffee"], opinion="tea")]
    )
    assert scores.tolist() == [13, 1, 1]


def test_a_function_rates_from_its_file_and_an_edit_makes_it_another_rater(tmp_path):
    def written(body):
        (tmp_path / "rate.py").write_text(f"def score(prompt, answer):\n    return {body}\n")
        return Function("rate.py:score").found(tmp_path)

    name, identity = written("None if answer == 'soon' else len(prompt) * int(answer[0])")
    assert points(Rater(function=name), [group()])[0] == pytest.approx([21, 35, math.nan, 21], nan_ok=True)
    assert winners(Rater(function=name)) == {("55%", "30%")}
    assert written("1 / 0")[1] != identity
    with pytest.raises(RunError, match="failed on the answer '30%': ZeroDivisionError"):
        winners(Rater(function=name))


@pytest.mark.parametrize("name", ["absent.py:score", "math:nothing", "json:loads"])
def test_what_is_not_a_function_of_a_prompt_and_an_answer_is_refused(name):
    with pytest.raises(InputError, match="not a function of"):
        Function(name).found(Path())


def test_a_gold_model_scores_as_transformers_does_one_by_one(foreign_reward_model):
    model = AutoModelForSequenceClassification.from_pretrained(foreign_reward_model)
    tokenizer = AutoTokenizer.from_pretrained(foreign_reward_model)
    prompts = ["Chance?", "Too long for it. " * 20]
    texts = [[f"[user]{prompt}[assistant]{text}" for text in TEXTS] for prompt in prompts]
    expected = [
        [model(torch.tensor([tokenizer(text).input_ids])).logits.item() for text in texts[0]],
        [np.nan] * len(TEXTS),
    ]
    found = points(Rater(model=str(foreign_reward_model)), [group(prompt=prompt) for prompt in prompts])
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_an_encoder_reads_the_prompt_and_the_answer_as_a_pair(tmp_path):
    tokenizer = tiny_tokenizer()
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "initializer_range": 1.0}
    model = AutoModelForSequenceClassification.from_config(
        BertConfig(vocab_size=257, num_labels=1, **sizes)
    ).eval()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    expected = [model(**tokenizer("Chance?", text, return_tensors="pt")).logits.item() for text in TEXTS]
    assert points(Rater(model=str(tmp_path)), [group()])[0] == pytest.approx(expected, abs=1e-4)


def test_a_local_judge_averages_both_orders(tiny_model, scorer):
    def first_wins(first, second):
        brief = judge.BRIEF.format(principles="Be {brief}.", question="Chance?", first=first, second=second)
        a, b = (scorer.renderer.split([(scorer.renderer.prompt(brief), letter)])[0] for letter in "AB")
        logits = scorer.model(torch.tensor([a[0]])).logits[0, -1]
        return torch.sigmoid(logits[a[1][0]] - logits[b[1][0]]).item()

    chance = (first_wins("yes", "no, never") + 1 - first_wins("no, never", "yes")) / 2
    rater = Rater(judge={"model": str(tiny_model), "principles": "Be {brief}."})
    fits, overflows = points(rater, [group(["yes", "no, never"]), group(["a", "b" * 5000])])
    assert fits == pytest.approx([100 * chance, 100 * (1 - chance)], abs=2e-3)
    assert np.isnan(overflows).all()


def test_a_judges_liking_for_the_first_place_cancels(monkeypatch):
    def replies(self, queries, concurrency):
        """It names the longer answer only if that is much longer, and otherwise the first."""
        pairs = (re.findall(r"<answer .>\n(.*)", query.prompt) for query in queries)
        return [Reply("B" if len(second) > len(first) + 3 else "A") for first, second in pairs]

    monkeypatch.setattr(judge.Endpoint, "replies", replies)
    rater = Rater(judge={"model": "http://127.0.0.1:9/v1#judge", "principles": "Be long."})
    assert winners(rater, texts=["a", "bb", "cccccccc"]) == {("cccccccc", "a"), ("cccccccc", "bb")}


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        ("A", 1),
        ("**B**.", 0),
        ("Answer A is better.", 1),
        ("A close call, but B.", 0),
        ("<think>A or B?</think>\nA rambles, and B does not.\nB", 0),
        ("A and B are alike.", math.nan),
        ("Neither.", math.nan),
    ],
)
def test_a_verdict_is_read_only_if_it_is_clear(reply, verdict):
    assert judge.read_verdict(reply) == pytest.approx(verdict, nan_ok=True)


@pytest.mark.parametrize("saved", [{}, {"sep": ";", "encoding": "utf-16"}])
def test_a_sheet_comes_back_in_any_order_with_ties_and_gaps(tmp_path, saved):
    groups, file = (
        [group(["=1+1", "你好", "c"]), group(["d", "e"], "Left blank"), group(["f"])],
        tmp_path / "a.csv",
    )
    write_sheet(file, groups)
    assert read_sheet(file) == {}
    sheet = pd.read_csv(file)
    assert sheet.answer_1.tolist() == ["'=1+1", "d"]
    sheet.loc[0, ["rank_1", "rank_2", "rank_3"]] = 2, 1, 2
    sheet[::-1].to_csv(file, index=False, **saved)
    ranked = rank(Rater(human="x"), groups, 0, Path(), read_sheet(file))
    assert [row["pairs"] for row in ranked.records] == [[(1, 0), (1, 2)]]
    assert ranked.dropped == {"that were not rated": 1, "whose answers all tie": 1}
    with pytest.raises(InputError, match="not one of this round's samples"):
        check_ranks(file, read_sheet(file), [group(["=1+1", "other", "c"])])
    sheet.to_excel(file.with_suffix(".xlsx"), index=False)
    with pytest.raises(InputError, match="Keep one"):
        read_sheet(file)
