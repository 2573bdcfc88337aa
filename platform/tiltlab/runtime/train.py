"""Runs the steps of a trial on Ray Train workers."""

from tempfile import gettempdir
from typing import Any
from uuid import uuid4

import ray.train
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.torch.config import _set_torch_distributed_env_vars, _setup_torch_process_group, _TorchBackend
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback

from tiltlab.config.resources import Resources
from tiltlab.errors import cause_of
from tiltlab.runtime.tasks import confine, rate
from tiltlab.study.plan import Step
from tiltlab.study.store import Store

RESTARTS = 3


class _Trainer(TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        # The cleaner needs a dashboard. Without one it floods the log and looks for other Ray instances.
        # Ray Data's would start a process for each group, to serve no data set.
        unwanted = PlacementGroupCleanerCallback | DatasetsCallback
        return [one for one in super()._create_default_callbacks() if not isinstance(one, unwanted)]


class _Backend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
        """Workers on one machine meet through a file: torch's TCP store listens on every interface and asks DNS."""
        if len(set(worker_group.execute(lambda: ray.get_runtime_context().get_node_id()))) > 1:
            return super().on_start(worker_group, backend_config)
        worker_group.execute(_set_torch_distributed_env_vars)
        meeting = worker_group.execute_single(0, lambda: f"file://{gettempdir()}/tiltlab-{uuid4().hex}")
        size, backend, timeout = len(worker_group), backend_config.backend, backend_config.timeout_s
        joins = [
            worker_group.execute_single_async(
                rank, _setup_torch_process_group, backend, rank, size, meeting, timeout
            )
            for rank in range(size)
        ]
        return ray.get(joins)


class _Config(TorchConfig):
    backend_cls = _Backend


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
        trainer = _Trainer(
            lambda: _work(steps, store, resources),
            torch_config=_Config(backend="nccl" if resources.gpus_per_worker else "gloo"),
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

    for step in steps:
        done = [store.done(step.goal)]
        dist.broadcast_object_list(done)
        if done[0]:
            continue
        try:
            {"samples": _sample, "feedback": _rate}.get(step.kind, _train)(step, store, resources)
        except Exception as error:
            if not _lost_a_peer(error):
                store.fail(step.key, cause_of(error))
                if _leads():
                    store.share([store.history_file(step.key)])
            raise
        dist.barrier()


def _leads() -> bool:
    return ray.train.get_context().get_world_rank() == 0


def _sample(step: Step, store: Store, resources: Resources) -> None:
    from tiltlab.training.sampling import sample_for_rating

    rows = sample_for_rating(
        store.fetch(step.model), store.rows(step.rows[0]), step.config, resources, step.seed
    )
    if _leads():
        store.save_rows(step.key, rows, {})


def _rate(step: Step, store: Store, resources: Resources) -> None:
    if _leads():
        rate(step, store, resources)


def _train(step: Step, store: Store, resources: Resources) -> None:
    from tiltlab.training.job import Job
    from tiltlab.training.stages import run_stage

    store.fetch_state(step.key)
    job = Job(
        settings=step.settings,
        resources=resources,
        seed=step.seed,
        template=step.config.template,
        rows=[row for key in step.rows for row in store.rows(key)],
        model=store.fetch(step.model),
        frozen={role: store.fetch(location) for role, location in step.frozen.items()},
        history=store.history_file(step.key),
        states=store.states(step.key),
        output=None if step.exports else store.weights(step.key),
        exports={update: store.weights(key) for update, key in step.exports.items() if not store.done(key)},
        until=step.until,
        on_export=lambda update: store.commit(step.exports[update]),
        share=store.share,
        withdraw=store.remove,
    )
    run_stage(step.kind, job)
    if _leads() and not step.until:
        store.commit(step.key)


def _lost_a_peer(error: Exception) -> bool:
    """gloo reports it as a plain RuntimeError. If Ray has already ended the group, any error can follow."""
    import torch.distributed as dist

    return not dist.is_initialized() or isinstance(error, dist.DistError) or "gloo/transport" in str(error)
