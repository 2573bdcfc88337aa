"""One actor for the whole study, which sees that work shared by trials is done once."""

import asyncio
from collections.abc import Callable
from typing import Any

import ray

from tiltlab.config.resources import Resources
from tiltlab.errors import cause_of
from tiltlab.runtime import tasks
from tiltlab.steps.base import Step
from tiltlab.steps.measuring import MeasurementTask
from tiltlab.store.folder import Store


class Dispatcher:
    """It owns the tasks, so they are outside any trial's placement group and outlive the trial that asked."""

    def __init__(self, store: Store, resources: Resources) -> None:
        self.store = store
        self.resources = resources
        self.owners: dict[str, str] = {}
        self.measuring: dict[str, asyncio.Task[None]] = {}

    async def claim(self, key: str, trial: str) -> bool:
        """Whether this trial is the one to compute the step."""
        return self.owners.setdefault(key, trial) == trial

    async def release(self, trial: str) -> None:
        self.owners = {key: owner for key, owner in self.owners.items() if owner != trial}

    async def run(self, step: Step) -> None:
        await self._task(tasks.run, step, heavy=bool(step.sources))

    async def measure(self, task: MeasurementTask) -> None:
        """Returns once each instrument has a result or a failure."""
        key = task.steps[0].key
        if key not in self.measuring:
            self.measuring[key] = asyncio.create_task(self._measure(task))
        await asyncio.shield(self.measuring[key])

    async def _measure(self, task: MeasurementTask) -> None:
        store = self.store
        pending = [step for step in task.steps if not store.done(step.key)]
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

    async def _task(self, function: Callable[..., None], work: Any, heavy: bool = True) -> None:
        resources = self.resources
        cpus, gpus = (resources.cpus_per_worker, resources.gpus_per_measurement) if heavy else (0, 0)
        await ray.remote(num_cpus=cpus, num_gpus=gpus)(function).remote(work, self.store, resources)
