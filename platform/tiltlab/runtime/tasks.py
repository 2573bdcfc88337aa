"""The work that runs as Ray tasks: measuring a checkpoint, sampling answers, and rating them."""

import os
import random

from threadpoolctl import threadpool_limits

from tiltlab.config.resources import Resources
from tiltlab.data.training import keep_usable
from tiltlab.feedback.rules import rank
from tiltlab.lm.identity import is_endpoint
from tiltlab.study.measuring import measure_visit
from tiltlab.study.plan import Step, Visit
from tiltlab.study.store import Store


def confine(resources: Resources, gpus: float | None) -> None:
    """Keeps this process to the devices that it was given."""
    if not gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray leaves every GPU visible to a task that asked for none.
    import torch

    threads = max(1, int(resources.cpus_per_worker or 1))
    torch.set_num_threads(threads)
    threadpool_limits(threads, "blas")


def measure(visit: Visit, store: Store, resources: Resources) -> None:
    if not is_endpoint(visit.weights.location):
        confine(resources, resources.gpus_per_measurement)
    measure_visit(visit, store)


def sample(step: Step, store: Store, resources: Resources) -> None:
    confine(resources, resources.gpus_per_measurement)
    from tiltlab.feedback.samples import draw_prompts, sample_answers
    from tiltlab.lm.scorer import Scorer

    rows = sample_answers(
        Scorer.from_pretrained(step.model, step.config.template),
        draw_prompts(store.rows(step.rows[0]), step.settings.prompts, step.seed),
        answers=step.settings.answers,
        max_tokens=step.config.align.max_answer_tokens,
        temperature=step.settings.temperature,
        seed=step.seed,
    )
    store.save_rows(step.key, rows, {})


def rate(step: Step, store: Store) -> None:
    rng = random.Random(step.seed)
    ranked = keep_usable(
        store.rows(step.rows[0]), lambda row: rank(step.settings.rater, row, rng), "feedback.rater"
    )
    store.save_rows(step.key, ranked.records, ranked.dropped)
