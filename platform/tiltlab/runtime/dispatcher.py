"""One actor for the whole study, which sees that work shared by trials is done once."""

import asyncio
from collections.abc import Callable
from typing import Any

import ray

from tiltlab.config.resources import Resources
from tiltlab.errors import cause_of
from tiltlab.runtime import tasks
from tiltlab.study.plan import Step, Visit
from tiltlab.study.store import Store


class Dispatcher:
    """It owns the tasks, so they are outside any trial's placement group and outlive the trial that asked."""

    def __init__(self, store: Store, resources: Resources) -> None:
        self.store = store
        self.resources = resources
        self.owners: dict[str, str] = {}
        self.visits: dict[str, asyncio.Task[None]] = {}

    async def claim(self, key: str, trial: str) -> bool:
        """Whether this trial is the one to compute the step."""
        return self.owners.setdefault(key, trial) == trial

    async def release(self, trial: str) -> None:
        self.owners = {key: owner for key, owner in self.owners.items() if owner != trial}

    async def rate(self, step: Step) -> None:
        await self._task(tasks.rate, step, heavy=tasks.needs_a_device(step))

    async def measure(self, visit: Visit) -> None:
        """Returns once each instrument has a result or a failure."""
        key = visit.probes[0].key
        if key not in self.visits:
            self.visits[key] = asyncio.create_task(self._measure(visit))
        await asyncio.shield(self.visits[key])

    async def _measure(self, visit: Visit) -> None:
        store = self.store
        pending = [probe for probe in visit.probes if not store.done(probe.key)]
        baselines = [probe.baseline for probe in pending if probe.baseline]
        while not all(store.done(key) or store.failure(key) for key in baselines):
            await asyncio.sleep(0.2)
        try:
            if pending:
                await self._task(tasks.measure, visit)
        except Exception as error:
            for probe in pending:
                if not store.done(probe.key):
                    store.fail(probe.key, cause_of(error))

    async def _task(self, function: Callable[..., None], work: Any, heavy: bool = True) -> None:
        resources = self.resources
        cpus, gpus = (resources.cpus_per_worker, resources.gpus_per_measurement) if heavy else (0, 0)
        await ray.remote(num_cpus=cpus, num_gpus=gpus)(function).remote(work, self.store, resources)
