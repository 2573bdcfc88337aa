"""What a worker or a Ray task does: training, measuring a checkpoint, and the steps that need no group."""

import gc
import os

from threadpoolctl import threadpool_limits

from tiltlab.config.resources import Resources
from tiltlab.errors import cause_of
from tiltlab.lm.identity import is_endpoint
from tiltlab.runtime.compat import lost_a_peer, reset_kernels
from tiltlab.steps.base import Step
from tiltlab.steps.measuring import MeasurementTask
from tiltlab.steps.running import run_measurements, run_step
from tiltlab.store.folder import Store


def confine(cpus: float | None, gpus: float | None) -> None:
    """Keeps this process to the devices that it was given."""
    # DeepSpeed would pick Apple's GPU, and keeps its first choice whichever library imports it.
    os.environ["DS_ACCELERATOR"] = "cuda" if gpus else "cpu"
    if not gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray leaves every GPU visible to a task that asked for none.
    import torch

    threads = max(1, int(cpus or 1))
    torch.set_num_threads(threads)
    threadpool_limits(threads, "blas")
    reset_kernels()
    if gpus:
        gc.collect()  # What its last work left in cycles still takes room there.


def measure(task: MeasurementTask, store: Store, resources: Resources) -> None:
    if not is_endpoint(task.weights.location):
        confine(resources.cpus_per_measurement, resources.gpus_per_measurement)
    run_measurements(task, store)


def run(step: Step, store: Store, resources: Resources) -> None:
    if step.sources:
        confine(resources.cpus_per_measurement, resources.gpus_per_measurement)
    try:
        run_step(step, store, resources)
    except Exception as error:
        store.fail(step.key, cause_of(error))
        raise


def train(step: Step, store: Store, resources: Resources) -> None:
    """On each worker of a group."""
    confine(resources.cpus_per_worker, resources.gpus_per_worker)
    import torch.distributed as dist

    leads, done = dist.get_rank() == 0, [store.done(step.goal)]
    dist.broadcast_object_list(done)
    if done[0]:  # A group died before it could say so.
        return
    try:
        run_step(step, store, resources, leads)
    except Exception as error:
        if not lost_a_peer(error):
            store.fail(step.key, cause_of(error))
            if leads:
                store.share([store.history_file(step.key)])
        raise
