"""Samples a policy's answers to prompts, for a rater to rank or an instrument to read."""

import random
from itertools import count, islice
from typing import Any

import torch
import torch.distributed as dist

from tiltlab.config.resources import Resources
from tiltlab.config.study import Config
from tiltlab.lm.loading import load_model, load_renderer
from tiltlab.lm.sampling import LocalSampler
from tiltlab.lm.scorer import Scorer

type Row = dict[str, Any]


def draw_prompts(prompts: list[Row], number: int, seed: int) -> list[Row]:
    """`number` prompts: all of them in a random order before any comes again."""
    rng = random.Random(seed)
    return list(islice((row for _ in count() for row in rng.sample(prompts, len(prompts))), number))


def sample_answers(
    policy: Scorer,
    prompts: list[Row],
    *,
    answers: int,
    max_tokens: int,
    temperature: float,
    seed: int,
    first: int = 0,
) -> list[Row]:
    """Each prompt's row with its `answers`, closed by the end-of-turn token, and `question` and `texts` to read.

    `drawn` has the answers as they were sampled. Their luck depends on the prompt's number, counted from `first`.
    """
    sampler, renderer = LocalSampler.of(policy), policy.renderer
    flat = [tuple(row["prompt"]) for row in prompts for _ in range(answers)]
    drawn = sampler.draw(
        flat, max_tokens=max_tokens, temperature=temperature, seed=seed, first=first * answers
    )
    rows = []
    for number, row in enumerate(prompts):
        group = drawn[number * answers : (number + 1) * answers]
        closed = [
            (*(token for token in one.tokens if token not in sampler.stops), renderer.end_of_turn)
            for one in group
        ]
        texts = {"question": renderer.decode(row["prompt"]), "texts": list(map(renderer.decode, closed))}
        rows.append(row | texts | {"answers": closed, "drawn": group})
    return rows


def sample_for_rating(
    model: str, prompts: list[dict[str, Any]], config: Config, resources: Resources, seed: int
) -> list[dict[str, Any]]:
    """Each worker takes a share and gets them all back. The answers do not depend on how many workers there are."""
    feedback, rank, workers = config.feedback, dist.get_rank(), dist.get_world_size()
    assert feedback
    drawn = sorted(
        draw_prompts(prompts, feedback.prompts, seed), key=lambda row: (len(row["prompt"]), row["prompt"])
    )
    first, last = (len(drawn) * edge // workers for edge in (rank, rank + 1))
    policy = load_model(model, dtype=torch.bfloat16 if resources.precision == "bf16" else torch.float32)
    rows = sample_answers(
        Scorer(policy.cuda() if resources.gpus_per_worker else policy, load_renderer(model, config.template)),
        drawn[first:last],
        answers=feedback.answers,
        max_tokens=config.align.max_answer_tokens,
        temperature=feedback.temperature,
        seed=seed,
        first=first,
    )
    shares: list[Any] = [None] * workers
    dist.all_gather_object(shares, [{key: row[key] for key in row if key != "drawn"} for row in rows])
    return [row for share in shares for row in share]
