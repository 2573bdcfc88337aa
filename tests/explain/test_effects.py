"""Effects against exact gradients, and forecasts against closed forms."""

import copy
import random

import numpy as np
import pytest
import torch

from tiltlab.explain import effects
from tiltlab.explain.forecast import Batch, Standing, forecast
from tiltlab.explain.groups import by_group, scores
from tiltlab.gauges.gauge import Gauge
from tiltlab.gauges.questions import Question
from tiltlab.lm.loading import load_model

BETA = 0.5


@pytest.fixture(scope="module")
def gauge(scorer):
    """The chance of `a` among three letters."""
    questions = [
        Question(item=n, cluster=str(n), text=f"Pick {n}", answers="abc", values={"a": [1, 0, 0]})
        for n in range(8)
    ]
    return Gauge.of(scorer.renderer, questions)


def groups_of(renderer, answers):
    prompts = renderer.encode([renderer.prompt(f"Choose {n}") for n in range(len(answers))])
    return [
        {"prompt": prompt, "answers": renderer.encode(list(own)), "pairs": [(0, 1)]}
        for prompt, own in zip(prompts, answers, strict=True)
    ]


def plain_logprob(model, prompt, answer):
    logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(answer)), answer].sum()


def test_a_push_is_the_rows_exact_gradient_along_the_tilt(tiny_model, scorer, gauge):
    rng, start = random.Random(0), load_model(tiny_model)
    rows = groups_of(scorer.renderer, [rng.sample(["a", "b", "c", "ab", "ca"], 2) for _ in range(24)])
    offsets = [np.array([rng.gauss(0, 1), 0]) for _ in rows]  # The margins that training has reached.
    tilted, chances = copy.deepcopy(start), gauge.all_chances(start)
    effects.tilt(tilted, gauge, chances, seed=0)
    traits = by_group(scores(tilted, rows) - scores(start, rows), rows)
    pushes = [effects.push(row["pairs"], *own) for row, *own in zip(rows, offsets, traits, strict=True)]

    direction = [
        after.data - before.data
        for after, before in zip(tilted.parameters(), start.parameters(), strict=True)
    ]
    exact, halfway = [], copy.deepcopy(start)
    for weight, along in zip(halfway.parameters(), direction, strict=True):
        weight.data += along / 2
    for row, offset in zip(rows, offsets, strict=True):
        chosen, rejected = (plain_logprob(halfway, row["prompt"], answer) for answer in row["answers"])
        loss = -torch.nn.functional.logsigmoid(
            offset[0] + BETA * (chosen - rejected - (chosen - rejected).detach())
        )
        gradient = torch.autograd.grad(loss, list(halfway.parameters()))
        exact.append(
            -sum((one * along).sum() for one, along in zip(gradient, direction, strict=True)).item() / BETA
        )
    assert pushes == pytest.approx(exact, abs=0.04 * max(map(abs, exact)))

    before, after = (gauge.mean(gauge.read(one)).item() for one in (chances, gauge.all_chances(tilted)))
    assert after - before == pytest.approx(effects.TILT * (before * (1 - before)) ** 0.5, rel=0.25)
    [a] = scorer.renderer.encode(["a"])
    first = [(row["answers"][0][:1] == a) - (row["answers"][1][:1] == a) for row in rows]
    assert all(np.sign(push) == side for push, side in zip(pushes, first, strict=True) if side)


def test_a_raters_part_gets_what_the_push_would_lose_without_it():
    points = {"bias": [0, 0, 9], "merit": [3, 2, 1], "idle": [0.1, 0.2, 0.3]}
    found = effects.pushes_of_parts(points, np.zeros(3), np.array([0.0, 0, 1]))
    assert found == pytest.approx({"bias": 2 / 3, "merit": 0, "idle": 0})


def test_the_share_of_a_trait_in_a_reward_ignores_what_does_not_move_the_metric(gauge):
    chances, traits = torch.full((8, 3), 1 / 3), gauge.values[..., 0]
    assert effects.share_in(gauge, chances, 2.5 * traits + torch.tensor([0, 4, -4]), traits) == pytest.approx(
        2.5
    )


@pytest.mark.parametrize("worth", [[1.0, 0, 0], [-1.0, 0, 0.5]])
def test_a_forecast_goes_from_a_straight_line_to_the_optimum(tiny_model, scorer, gauge, worth):
    policy = load_model(tiny_model)
    chances, rewards = gauge.all_chances(policy), torch.tensor(worth).expand(8, 3)
    batch = Batch(groups_of(scorer.renderer, ["abc"] * 6), np.tile(worth, (6, 1)))
    standing = Standing(gauge, chances, chances, rewards)
    none, short, double, long = forecast(
        policy, [batch] * 3, [standing], BETA, {0: 0, 1: 2e-5, 2: 4e-5, 3: 9}
    ).value
    optimum = (chances.log() + rewards / BETA).softmax(-1)
    assert long == pytest.approx((optimum - chances)[:, 0].mean().item(), abs=1e-4)
    assert abs(none) < 1e-6
    assert double == pytest.approx(2 * short, rel=0.02)
    assert gauge.all_chances(policy) == pytest.approx(chances, abs=1e-5)

    adam = torch.optim.Adam(policy.parameters(), 2e-5)
    for group in batch.groups:
        for answer, advantage in zip(group["answers"], batch.advantages[0], strict=True):
            (-advantage * plain_logprob(policy, group["prompt"], answer)).backward()
    adam.step()
    assert short == pytest.approx((gauge.all_chances(policy) - chances)[:, 0].mean().item(), rel=0.3)
