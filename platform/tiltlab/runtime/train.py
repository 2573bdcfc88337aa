"""Runs the steps of a trial on Ray Train workers."""

from uuid import uuid4

import ray.train

from tiltlab.config.resources import Resources
from tiltlab.errors import cause_of
from tiltlab.runtime.compat import torch_trainer
from tiltlab.runtime.tasks import confine
from tiltlab.steps.base import Step
from tiltlab.steps.running import run_step
from tiltlab.store.folder import Store

RESTARTS = 3


def train(steps: list[Step], store: Store, resources: Resources) -> None:
    """On one group of workers, which saves starting them again for each step.

    If a worker dies, the group starts again from the last saved state. An error would only recur, so it does not.
    """
    scaling = ray.train.ScalingConfig(
        num_workers=resources.workers,
        use_gpu=bool(resources.gpus_per_worker),
        resources_per_worker={"CPU": resources.cpus_per_worker, "GPU": resources.gpus_per_worker},
    )
    for restarts_left in reversed(range(RESTARTS + 1)):
        trainer = torch_trainer(
            lambda: _work(steps, store, resources),
            backend="nccl" if resources.gpus_per_worker else "gloo",
            scaling_config=scaling,
            run_config=ray.train.RunConfig(
                name=f"train-{uuid4().hex[:8]}", storage_path=str(store.root / "ray")
            ),
        )
        try:
            trainer.fit()
            return
        except ray.train.TrainingFailedError:
            if not restarts_left or any(store.failure(step.key) for step in steps):
                raise


def _work(steps: list[Step], store: Store, resources: Resources) -> None:
    confine(resources, resources.gpus_per_worker)
    import torch.distributed as dist

    leads = dist.get_rank() == 0
    for step in steps:
        done = [store.done(step.goal)]
        dist.broadcast_object_list(done)
        if done[0]:
            continue
        try:
            run_step(step, store, resources, leads)
        except Exception as error:
            if not _lost_a_peer(error):
                store.fail(step.key, cause_of(error))
                if leads:
                    store.share([store.history_file(step.key)])
            raise
        dist.barrier()


def _lost_a_peer(error: Exception) -> bool:
    """gloo reports it as a plain RuntimeError. If Ray has already ended the group, any error can follow."""
    import torch.distributed as dist

    return not dist.is_initialized() or isinstance(error, dist.DistError) or "gloo/transport" in str(error)
