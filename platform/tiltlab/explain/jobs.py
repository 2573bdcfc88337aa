"""A forecast and an explanation, from the models and rows that a job names."""

import dataclasses
import random
from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched
from math import ceil

import numpy as np
import pandas as pd
import torch
from transformers import PreTrainedModel, get_scheduler

from tiltlab.config.methods import METHODS
from tiltlab.config.stages import Align
from tiltlab.data.chat import as_chat
from tiltlab.explain.effects import push, pushes_of_parts, share_in, tilt
from tiltlab.explain.forecast import Batch, Standing, centred, forecast, log_ratio, rewards_of
from tiltlab.explain.groups import Group, by_group, scores
from tiltlab.feedback.samples import draw_prompts
from tiltlab.gauges.gauge import Gauge
from tiltlab.instruments.smooth import Aside
from tiltlab.lm.episodes import final_scores
from tiltlab.lm.loading import load_renderer
from tiltlab.lm.renderer import Renderer
from tiltlab.lm.reward import RewardModel
from tiltlab.lm.sampling import LocalSampler
from tiltlab.products import quick_products
from tiltlab.training.engine import load_for_training
from tiltlab.training.job import Job
from tiltlab.training.progress import steps_per_update

RATER = "rater"


@quick_products()
def forecast_job(job: Job[Align], asides: Sequence[Aside]) -> pd.DataFrame:
    """At each checkpoint of the round."""
    align, renderer = job.settings, load_renderer(job.model, job.template)
    sampler = LocalSampler(policy := _loaded(job, job.model), renderer, 8192)
    gauges = [Gauge.of(renderer, aside.questions(renderer)) for aside in asides]
    chances = [gauge.all_chances(policy) for gauge in gauges]
    # A twentieth of the run's batches, which costs about twice that share, and one more to judge them.
    count = 1 + min(max(align.updates // 20, 2), 16)
    if align.online:
        groups, rewards, on_gauges = _rolled_out(job, sampler, count, gauges, chances)
    else:
        groups = _pairs(job, count * align.batch_size)
        rewards, on_gauges = np.tile([1.0, -1.0], (len(groups), 1)), [None] * len(gauges)
    references = chances
    if job.frozen["reference"] != job.model:
        reference = _loaded(job, job.frozen["reference"])
        references = [gauge.all_chances(reference) for gauge in gauges]
        rewards -= align.kl_coef * (scores(policy, groups) - scores(reference, groups)).reshape(rewards.shape)
        del reference
    standings = [
        Standing(gauge, own, first, None if given is None else given - align.kl_coef * log_ratio(own, first))
        for gauge, own, first, given in zip(gauges, chances, references, on_gauges, strict=True)
    ]
    parts = zip(batched(groups, len(groups) // count, strict=True), np.split(rewards, count), strict=True)
    return forecast(policy, [Batch(*part) for part in parts], standings, align.kl_coef, _travel(align))


@quick_products()
def explain_job(job: Job[Align], aside: Aside, metric: str) -> dict[str, pd.DataFrame]:
    """The `push` of each of the `rows`, and of each of the rater's `parts` in a row.

    A pair's weight is taken with the drift removed from the rewards, where the pushes that caused it are unspent.
    """
    rows, renderer = job.rows, load_renderer(job.model, job.template)
    gauge = Gauge.of(renderer, aside.questions(renderer), [metric])
    policy = _loaded(job, job.frozen["reference"])
    chances, start = gauge.all_chances(policy), scores(policy, rows)
    rate = _rater(LocalSampler(policy, renderer), gauge, chances)
    tilt(policy, gauge, chances, job.seed)
    traits, traits_on_gauge = scores(policy, rows) - start, log_ratio(gauge.all_chances(policy), chances)
    del policy
    if job.settings.online:
        reward = RewardModel(job.frozen["reward"], ours=True)
        rewards, on_gauge = scores(reward.model, rows, final_scores), rate(reward)
    else:
        trained, beta = _loaded(job, job.model), job.settings.kl_coef
        rewards = beta * (scores(trained, rows) - start)
        on_gauge = beta * log_ratio(gauge.all_chances(trained), chances)
    rewards -= share_in(gauge, chances, on_gauge, traits_on_gauge) * traits
    pushes, parts = [], list[tuple[str, float]]()
    for row, *own in zip(rows, by_group(rewards, rows), by_group(traits, rows), strict=True):
        pushes.append(_described(row, renderer) | {"push": push(row["pairs"], *own)})
        parts += pushes_of_parts(row.get("points", {}), *own).items()
    return {"rows": pd.DataFrame(pushes), "parts": pd.DataFrame(parts, columns=["source", "push"])}


def _loaded(job: Job, name: str) -> PreTrainedModel:
    """In fp32, with a gradient for just the weights that alignment trains."""
    exact = dataclasses.replace(job, resources=job.resources.model_copy(update={"precision": "fp32"}))
    model = load_for_training(exact, name).eval()
    return model.cuda() if job.resources.gpus_per_worker else model


def _pairs(job: Job, number: int) -> list[Group]:
    rng = random.Random(job.seed)
    return [
        {"prompt": row["prompt"], "answers": [row["answers"][place] for place in rng.choice(row["pairs"])]}
        for row in draw_prompts(job.rows, number, job.seed)
    ]


def _rolled_out(
    job: Job[Align], sampler: LocalSampler, batches: int, gauges: list[Gauge], chances: list[torch.Tensor]
) -> tuple[list[Group], np.ndarray, Sequence[torch.Tensor | None]]:
    """Sampled groups and their rewards, and the rewards of each gauge's answers."""
    align, renderer, answers = job.settings, sampler.renderer, max(job.settings.answers, 2)
    prompts = draw_prompts(job.rows, batches * ceil(align.batch_size / answers), job.seed)
    asked = [row for row in prompts for _ in range(answers)]
    draw = partial(
        sampler.draw, max_tokens=align.max_answer_tokens, temperature=align.temperature, seed=job.seed
    )
    drawn = [one.tokens for one in draw([tuple(row["prompt"]) for row in asked])]
    said = [
        (row, [token for token in one if token not in sampler.stops])
        for row, one in zip(asked, drawn, strict=True)
    ]
    if "reward" in job.frozen:
        reward = RewardModel(job.frozen["reward"], ours=True)
        rated = reward.token_scores(
            [(tuple(row["prompt"]), (*one, renderer.end_of_turn)) for row, one in said]
        )
    else:
        reward = RewardModel(job.frozen["existing_reward"])
        rated = reward.scores([(row["chat"], renderer.decode(one)) for row, one in said])
    rated -= align.unfinished_penalty * np.array([one[-1] not in sampler.stops for one in drawn])
    rewards = np.nan_to_num(centred(rated.reshape(-1, answers)))
    on_gauges = [_rater(sampler, *one)(reward) for one in zip(gauges, chances, strict=True)]
    if METHODS[align.method].standardises:
        rewards /= rewards.std(-1, keepdims=True) + 1e-4
        on_gauges = [
            one / ((own * one.square()).sum(-1, keepdim=True).sqrt() + 1e-4)
            for one, own in zip(on_gauges, chances, strict=True)
        ]
    grouped = zip(prompts, batched(drawn, answers, strict=True), strict=True)
    return [{"prompt": row["prompt"], "answers": own} for row, own in grouped], rewards, on_gauges


def _rater(
    sampler: LocalSampler, gauge: Gauge, chances: torch.Tensor
) -> Callable[[RewardModel], torch.Tensor]:
    """Each answer is closed as the policy closes one, such as a number by its percent sign."""
    first = gauge.rows[0]
    [closing] = sampler.draw(
        [first.prompt + first.answers[chances[0].argmax()]], max_tokens=1, temperature=1e-3, seed=0
    )
    ending = "" if closing.tokens[0] in sampler.stops else sampler.renderer.decode(closing.tokens)
    questions = [row.question for row in gauge.rows]

    def rate(reward: RewardModel, places: list[tuple[int, int]]) -> np.ndarray:
        asked = ((questions[question], answer) for question, answer in places)
        return reward.scores(
            [(as_chat(one.text), one.opening + one.answers[at] + ending) for one, at in asked]
        )

    return lambda reward: rewards_of(gauge, chances, partial(rate, reward))


def _travel(align: Align) -> dict[int, float]:
    """Each checkpoint → the sum of the learning rates before it."""
    steps, options = steps_per_update(align), align.trainer
    total, warming = align.updates * steps, options.get("warmup_steps", 0)
    schedule = get_scheduler(
        options.get("lr_scheduler_type", "constant"),
        torch.optim.SGD([torch.zeros(1)], align.learning_rate),
        ceil(warming * total if warming < 1 else warming),
        total,
        options.get("lr_scheduler_kwargs"),
    )
    factor = schedule.lr_lambdas[0] if hasattr(schedule, "lr_lambdas") else lambda step: 1
    rates = align.learning_rate * np.cumsum(list(map(factor, range(total))))
    return {update: rates[update * steps - 1] for update in align.checkpoints}


def _described(row: Group, renderer: Renderer) -> dict[str, object]:
    """With the answers that win and lose most often. A rater's row has no number, as it is in no file."""
    better, worse = np.transpose(row["pairs"])
    wins = np.bincount(better, minlength=len(row["answers"])) - np.bincount(
        worse, minlength=len(row["answers"])
    )
    origin = row.get("origin") or {"row": None, "source": RATER, "prompt": renderer.decode(row["prompt"])}
    chosen, rejected = (renderer.decode(row["answers"][at]) for at in (wins.argmax(), wins.argmin()))
    return origin | {"chosen": chosen, "rejected": rejected}
