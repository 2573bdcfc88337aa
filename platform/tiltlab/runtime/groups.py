"""Groups of Ray Train workers, which take one piece of work after another, whichever trial it is for.

Starting a group costs more than a small stage does, most of it in imports.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

import ray

from tiltlab.runtime.cluster import Fit
from tiltlab.runtime.compat import torch_trainer
from tiltlab.store.folder import Store

RESTARTS = 3
IDLE_SECONDS = 600
IDLE_SECONDS_IN_THE_WAY = 2
"""For a group whose devices the study's tasks may be waiting for."""


@dataclass
class _Order:
    work: Callable[[], None]
    hopeless: Callable[[], object]
    """Whether it has failed by an error, which would only recur."""
    outcome: asyncio.Future[None] = field(default_factory=asyncio.Future)
    restarts: int = 0


@dataclass
class _Group:
    life: asyncio.Task[None]
    started: bool = False
    order: _Order | None = None


class Groups:
    """Lives in an actor, whose `next_work` the workers call. Work starts in the order in which it came."""

    def __init__(self, store: Store, fit: Fit, take_tasks: bool) -> None:
        self.store, self.fit = store, fit
        self.most = max(fit.at_once, fit.room) if take_tasks else fit.at_once
        self.patience = IDLE_SECONDS if take_tasks else IDLE_SECONDS_IN_THE_WAY
        self.threads = ThreadPoolExecutor(2 * self.most)  # As many can be leaving as are starting.
        self.groups: dict[str, _Group] = {}
        self.waiting = deque[_Order]()
        self.news = asyncio.Event()

    async def do(self, work: Callable[[], None], hopeless: Callable[[], object] = bool) -> None:
        """On every worker of one group. If a worker dies, another group takes it up."""
        self.waiting.append(order := _Order(work, hopeless))
        self._muster()
        await order.outcome

    async def next_work(self, name: str) -> Callable[[], None] | None:
        """For a group that has done what it was last given. None ends it."""
        if not (group := self.groups.get(name)):
            return None
        if group.order:
            group.order.outcome.set_result(None)
        group.started, group.order = True, None
        with suppress(TimeoutError):
            async with asyncio.timeout(self.patience):
                while self.patience and not self.waiting and name in self.groups:
                    self.news.clear()
                    await self.news.wait()
        if not self.waiting or name not in self.groups:  # It can die as it waits.
            self.groups.pop(name, None)
            return None
        group.order = self.waiting.popleft()
        return group.order.work

    async def dismiss(self) -> None:
        """Once all work is done. A group that has yet to start ends with the actor."""
        self.patience = 0
        self.news.set()
        await asyncio.gather(*(group.life for group in self.groups.values() if group.started))

    def _muster(self) -> None:
        wanted = len(self.waiting) + sum(bool(group.order) for group in self.groups.values())
        while len(self.groups) < min(wanted, self.most):
            name = f"train-{uuid4().hex[:8]}"
            self.groups[name] = _Group(asyncio.create_task(self._live(name)))
        self.news.set()

    async def _live(self, name: str) -> None:
        try:
            await asyncio.wrap_future(self.threads.submit(self._trainer(name).fit))
        except Exception as error:
            if group := self.groups.pop(name, None):
                self._lost(group, error)
        self._muster()

    def _lost(self, group: _Group, error: Exception) -> None:
        # A failure to start counts against the work that waits, or groups would be started for ever.
        order = self.waiting.popleft() if self.waiting and not group.started else group.order
        if order and (order.restarts == RESTARTS or order.hopeless()):
            order.outcome.set_exception(error)
        elif order:
            order.restarts += 1
            self.waiting.appendleft(order)

    def _trainer(self, name: str) -> Any:
        from ray.train import RunConfig, ScalingConfig

        resources, actor = self.fit.resources, ray.get_runtime_context().current_actor
        return torch_trainer(
            lambda: _serve(actor, name),
            backend="nccl" if resources.gpus_per_worker else "gloo",
            scaling_config=ScalingConfig(
                num_workers=resources.workers,
                use_gpu=bool(resources.gpus_per_worker),
                resources_per_worker={"CPU": resources.cpus_per_worker, "GPU": resources.gpus_per_worker},
                placement_strategy="STRICT_PACK" if self.fit.on_one_node else "PACK",
            ),
            run_config=RunConfig(name=name, storage_path=str(self.store.root / "ray")),
        )


def _serve(actor: Any, name: str) -> None:
    import torch.distributed as dist

    while True:
        sent = [None if dist.get_rank() else ray.cloudpickle.dumps(ray.get(actor.next_work.remote(name)))]
        dist.broadcast_object_list(sent)
        if not (work := ray.cloudpickle.loads(sent[0])):
            return
        work()
        dist.barrier()
