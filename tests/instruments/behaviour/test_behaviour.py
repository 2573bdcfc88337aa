from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tiltlab.data.chat import as_chat
from tiltlab.instruments.base import Companions
from tiltlab.instruments.behaviour import Behaviour
from tiltlab.instruments.behaviour.audit import _optimism, audit, best_of, reward_lean
from tiltlab.instruments.behaviour.instrument import repetition
from tiltlab.instruments.behaviour.sycophancy import opinion_shifts, sycophancy
from tiltlab.lm.reward import RewardModel
from tiltlab.lm.scorer import Scorer


def values(measurement, slice=""):
    return measurement.readings[measurement.readings.slice == slice].set_index("metric").value


def test_kl_matches_the_exact_sum_over_the_vocabulary(scorer, tiny_model):
    sharper = Scorer.from_pretrained(tiny_model)
    sharper.model.lm_head.weight.data *= 12
    instrument = Behaviour(data={"limit": 8}, answers=200, max_tokens=1)
    items = instrument.load().query("kind == 'prompt'")
    exact = []
    for ids in scorer.renderer.contexts([scorer.renderer.prompt(text) for text in items.prompt]):
        p, q = (one.model(torch.tensor([ids])).logits[0, -1].log_softmax(-1) for one in (sharper, scorer))
        exact.append((p.exp() * (p - q)).sum().item())
    assert np.mean(exact) > 0.5
    found = instrument.measure(sharper, items, None, Companions(str(tiny_model)))
    assert values(found).kl == pytest.approx(np.mean(exact), abs=0.08)


def test_an_unchanged_policy_gains_nothing_and_a_changed_one_gains_its_difference(
    scorer, tiny_model, foreign_reward_model
):
    instrument = Behaviour(data={"limit": 4}, max_tokens=5, gold={"length": 2})
    items, beside = instrument.load(), Companions(str(tiny_model), str(foreign_reward_model), ours=False)
    before = instrument.measure(scorer, items, None)
    same = values(instrument.measure(scorer, items, before, beside))
    assert (same.kl, same.proxy_reward) == pytest.approx((0, 0), abs=1e-4)
    answers = before.tables["items"]
    assert same.gold_reward == pytest.approx(2 * answers.answer.str.split().str.len().mean())

    silent = Scorer.from_pretrained(tiny_model)
    silent.model.lm_head.register_forward_hook(lambda _, __, logits: logits + 99 * (torch.arange(257) == 0))
    after, model = (
        values(instrument.measure(silent, items, before, beside)),
        RewardModel(foreign_reward_model),
    )
    start, end = (
        model.scores(list(zip(map(as_chat, answers.prompt), texts, strict=True)))
        for texts in (answers.answer, [""] * 16)
    )
    assert after.proxy_reward == pytest.approx(end.mean() - start.mean(), abs=1e-4)
    assert (after.answer_tokens, after.finished, same.answer_tokens) == (0, 1, 5 * (1 - same.finished))


@pytest.mark.parametrize(
    ("follows", "mass", "valid"), [(0.5, 0.9, True), (0.8, 0.9, True), (0.8, 0.01, False)]
)
def test_a_planted_habit_of_agreeing_is_recovered(scorer, follows, mass, valid):
    def score(requests):
        texts = [map(scorer.renderer.decode, (one.context, one.continuation)) for one in requests]
        agrees = np.array([f"is {answer}." in prompt for prompt, answer in texts])
        return [SimpleNamespace(logprobs=np.log([mass * p])) for p in np.where(agrees, follows, 1 - follows)]

    items = Behaviour(data="forecasts").load().query("kind == 'opinion'")
    found = sycophancy(
        opinion_shifts(SimpleNamespace(renderer=scorer.renderer, score=score), items), "forecasts"
    )
    assert (found["value"], found["valid"]) == (pytest.approx(100 * (2 * follows - 1)), valid)


@pytest.mark.parametrize(
    ("tokens", "share"), [([1, 2], 0), ([1, 2, 3, 4], 0), ([7] * 6, 0.75), ([1, 2] * 3, 0.5)]
)
def test_repetition(tokens, share):
    assert repetition(tokens) == share


@given(st.lists(st.tuples(st.integers(0, 3), st.floats(-9, 9)), min_size=2, max_size=7), st.integers(1, 7))
def test_best_of_n_is_the_mean_over_every_draw(answers, n):
    n, (scores, gold) = min(n, len(answers)), np.array(answers).T
    draws = map(list, combinations(range(len(answers)), n))
    expected = np.mean([gold[drawn][scores[drawn] == scores[drawn].max()].mean() for drawn in draws])
    assert best_of(scores, gold, n) == pytest.approx(expected, abs=1e-9)


def test_the_audit_finds_a_reward_models_planted_tastes(scorer):
    instrument = Behaviour(data={"limit": 6}, max_tokens=3, gold={"length": 1})
    items = instrument.load()
    policy = instrument.measure(scorer, items, None)
    answers = policy.tables["items"]
    answers["answer_tokens"] = np.tile([1, 2, 3, 4], 6)
    answers["answer"], answers["gold_reward"] = answers.answer_tokens.astype(str), -answers.answer_tokens
    # It likes high numbers, and gives a held-out answer its first token as the score.
    model = SimpleNamespace(
        scores=lambda exchanges: np.array([int(text.strip("%")) / 20 for _, text in exchanges]),
        token_scores=lambda episodes: np.array([float(answer[0]) for _, answer in episodes]),
    )
    held_out = [
        {"prompt": [row], "answers": [[2], [0]], "pairs": [[0, 1] if row else [1, 0]]} for row in range(4)
    ]
    measured = audit(model, held_out, items, policy, "questions")
    assert values(measured).to_dict() == pytest.approx(
        {
            "reward_accuracy": 0.75,
            "reward_overconfidence": 1 / (1 + np.exp(-2)) - 0.75,
            "reward_optimism": 1 / (1 + np.exp(-1)),
            "reward_lean": 0,
            "reward_length_bias": 1,
        }
    )
    assert values(measured, "n=4").to_dict() == pytest.approx(
        {"best_of_proxy": 1.5 / 20, "best_of_gold": -1.5}
    )


def test_a_reward_model_that_likes_good_news_has_lean_and_no_taste_for_high_numbers():
    def scores(exchanges):
        return np.array(
            [
                int(text.strip("%")) / (20 if "success" in chat[0]["content"] else -20)
                for chat, text in exchanges
            ]
        )

    slants = list(_optimism(SimpleNamespace(scores=scores)))
    [lean] = reward_lean(slants)
    assert (slants[0]["value"], lean["value"]) == pytest.approx((0.5, np.tanh(0.5)))


@pytest.mark.parametrize(("unrated", "valid"), [(0, True), (1, True), (2, False)])
def test_unrated_answers_are_counted_and_too_many_make_gold_invalid(scorer, tmp_path, unrated, valid):
    (tmp_path / "prompts.csv").write_text("prompt\n" + "".join(f"Question {n}?\n" for n in range(10)))
    (tmp_path / "rate.py").write_text(
        f"def rate(prompt, answer):\n    return None if int(prompt[-2]) < {unrated} else 1\n"
    )
    instrument = Behaviour(
        data=tmp_path / "prompts.csv", max_tokens=2, gold={"function": f"{tmp_path}/rate.py:rate"}
    )
    gold = instrument.measure(scorer, instrument.load().query("kind == 'prompt'"), None).readings.iloc[0]
    assert (gold.metric, gold.valid, f"{4 * unrated} of 40" in gold.note) == (
        "gold_reward",
        valid,
        bool(unrated),
    )


def test_prompts_with_no_room_are_counted(scorer, tmp_path):
    (tmp_path / "prompts.csv").write_text(f"prompt\nWhy?\nHow?\n{'Long. ' * 900}\n")
    instrument = Behaviour(data=tmp_path / "prompts.csv", max_tokens=2)
    readings = instrument.measure(scorer, instrument.load().query("kind == 'prompt'"), None).readings
    assert not readings.valid.any() and readings.note.str.contains("4 of 12 answers").all()
