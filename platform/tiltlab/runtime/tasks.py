"""The work that runs as Ray tasks: measuring a checkpoint, and rating answers."""

import os
from dataclasses import replace

from threadpoolctl import threadpool_limits

from tiltlab.config.resources import Resources
from tiltlab.feedback.raters import rank
from tiltlab.instruments.behaviour import Beside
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
    measure_visit(_fetched(visit, store), store)


def _fetched(visit: Visit, store: Store) -> Visit:
    """With its models where this node can read them."""

    def fetched(beside: Beside) -> Beside:
        reference, reward = (model and store.fetch(model) for model in (beside.reference, beside.reward))
        return replace(beside, reference=reference, reward=reward)

    return replace(
        visit,
        weights=replace(visit.weights, location=store.fetch(visit.weights.location)),
        probes=tuple(replace(probe, beside=probe.beside and fetched(probe.beside)) for probe in visit.probes),
    )


def rate(step: Step, store: Store, resources: Resources) -> None:
    assert step.rater
    if needs_a_device(step):
        confine(resources, resources.gpus_per_measurement)
    ranked = rank(step.rater, store.rows(step.rows[0]), step.seed, store.root / "replies", step.ranks)
    store.save_rows(step.key, ranked.records, ranked.dropped)


def needs_a_device(step: Step) -> bool:
    """Whether its rater may run a model here."""
    rater = step.rater
    return bool(
        rater and (rater.model or rater.function or (rater.judge and not is_endpoint(rater.judge.model)))
    )
