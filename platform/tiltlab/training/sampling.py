"""Samples a round's answers for the rater, on the training workers."""

from typing import Any

import torch
import torch.distributed as dist

from tiltlab.config.resources import Resources
from tiltlab.config.study import Config
from tiltlab.feedback.samples import draw_prompts, sample_answers
from tiltlab.lm.loading import load_model, load_renderer
from tiltlab.lm.scorer import Scorer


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
