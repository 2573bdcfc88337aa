"""One actor for the whole study, which hands out its work and sees that what trials share is done once."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import ray

from tiltlab.errors import RunError, cause_of
from tiltlab.runtime import tasks
from tiltlab.runtime.cluster import Fit
from tiltlab.runtime.groups import Groups
from tiltlab.steps.base import Step
from tiltlab.steps.measuring import MeasurementTask
from tiltlab.store.folder import Store


class Dispatcher:
    """It owns the tasks and workers, so they are outside any trial's placement group and outlive the trial."""

    def __init__(self, store: Store, fit: Fit, trains: bool) -> None:
        self.store = store
        self.resources = resources = fit.resources
        # A lone worker with a task's devices can do that task, with what it has already imported and loaded.
        # Ray itself keeps a task's process for the next, unless it had a GPU.
        alike = resources.workers == 1 and resources.gpus_per_worker == resources.gpus_per_measurement
        self.workers_take_tasks = alike and (trains or bool(resources.gpus_per_worker))
        self.groups = Groups(store, fit, self.workers_take_tasks)
        self.locks = defaultdict[str, asyncio.Lock](asyncio.Lock)

    async def run(self, steps: list[Step]) -> None:
        """In order. The first to fail is recorded, and ends it."""
        for step in steps:
            async with self.locks[step.key]:
                if not self.store.done(step.goal):
                    await self._run(step)

    async def measure(self, task: MeasurementTask) -> None:
        """Returns once each instrument has a result or a failure."""
        store = self.store
        async with self.locks[task.steps[0].key]:
            pending = [step for step in task.steps if not (store.done(step.key) or store.failure(step.key))]
            baselines = [step.baseline for step in pending if step.baseline]
            while not all(store.done(key) or store.failure(key) for key in baselines):
                await asyncio.sleep(0.2)
            try:
                if pending:
                    await self._task(tasks.measure, task)
            except Exception as error:
                for step in pending:
                    if not store.done(step.key):
                        store.fail(step.key, cause_of(error))

    async def next_work(self, group: str) -> Callable[[], None] | None:
        return await self.groups.next_work(group)

    async def dismiss(self) -> None:
        await self.groups.dismiss()

    async def _run(self, step: Step) -> None:
        failure = partial(self.store.failure, step.key)
        if cause := failure():
            raise RunError(cause)
        try:
            if step.on_workers:
                await self.groups.do(partial(tasks.train, step, self.store, self.resources), failure)
            else:
                await self._task(tasks.run, step, bool(step.sources), failure)
        except Exception as error:
            if not failure():
                self.store.fail(step.key, cause_of(error))
            raise RunError(failure()) from None

    async def _task(
        self,
        function: Callable[..., None],
        work: Any,
        heavy: bool = True,
        hopeless: Callable[[], object] = bool,
    ) -> None:
        resources = self.resources
        if heavy and self.workers_take_tasks:
            return await self.groups.do(partial(function, work, self.store, resources), hopeless)
        cpus, gpus = (resources.cpus_per_measurement, resources.gpus_per_measurement) if heavy else (0, 0)
        return await ray.remote(num_cpus=cpus, num_gpus=gpus)(function).remote(work, self.store, resources)
