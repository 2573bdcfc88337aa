"""The work that runs as Ray tasks: measuring a checkpoint, and the steps that need no training workers."""

import os

from threadpoolctl import threadpool_limits

from tiltlab.config.resources import Resources
from tiltlab.lm.identity import is_endpoint
from tiltlab.steps.base import Step
from tiltlab.steps.measuring import MeasurementTask
from tiltlab.steps.running import run_measurements, run_step
from tiltlab.store.folder import Store


def confine(resources: Resources, gpus: float | None) -> None:
    """Keeps this process to the devices that it was given."""
    # DeepSpeed would pick Apple's GPU, and keeps its first choice whichever library imports it.
    os.environ["DS_ACCELERATOR"] = "cuda" if gpus else "cpu"
    if not gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray leaves every GPU visible to a task that asked for none.
    import torch

    threads = max(1, int(resources.cpus_per_worker or 1))
    torch.set_num_threads(threads)
    threadpool_limits(threads, "blas")


def measure(task: MeasurementTask, store: Store, resources: Resources) -> None:
    if not is_endpoint(task.weights.location):
        confine(resources, resources.gpus_per_measurement)
    run_measurements(task, store)


def run(step: Step, store: Store, resources: Resources) -> None:
    if step.sources:
        confine(resources, resources.gpus_per_measurement)
    run_step(step, store, resources)
