"""While a study runs, keeps its folder up to date and within its retention rule."""

from collections.abc import Iterator
from contextlib import contextmanager

from tiltlab.config.study import Config
from tiltlab.runtime.cluster import on_every_node
from tiltlab.runtime.terminal import every
from tiltlab.study.needs import writers
from tiltlab.study.plan import Plan
from tiltlab.study.retention import expired, spent
from tiltlab.study.store import Store

SECONDS_BETWEEN_ROUNDS = 5
SECONDS_TO_EVICT = 20


@contextmanager
def kept_up(plan: Plan, config: Config, store: Store) -> Iterator[None]:
    """Needs Ray to be connected."""
    deleted, evicted = set[str](), set[str]()

    def evict(keys: set[str]) -> None:
        if store.remote and keys:
            on_every_node(type(store).evict, store, keys, seconds=SECONDS_TO_EVICT)
            evicted.update(keys)

    def attend() -> None:
        store.sync()
        for key in expired(plan, config, store.local, over=False) - deleted:
            store.remove(store.weights(key))
            deleted.add(key)
        if store.remote:
            stages = {step.key for step in plan.steps if step.exports and store.local.done(step.key)}
            evict((spent(plan, store.local) | stages) - evicted)

    with every(SECONDS_BETWEEN_ROUNDS, attend):
        yield
    store.sync()
    evict({*writers(plan), *(step.key for step in plan.steps)} - evicted)
