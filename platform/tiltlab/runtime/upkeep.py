"""While a study runs, keeps its folder up to date and within its retention rule."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tiltlab.config.study import Config
from tiltlab.plan.retention import expired, spent
from tiltlab.plan.trials import Plan
from tiltlab.runtime.cluster import on_every_node
from tiltlab.runtime.terminal import every
from tiltlab.store.folder import SHARED, Store

SECONDS_BETWEEN_SYNCS = 5
SECONDS_BETWEEN_EVICTIONS = 60  # Each starts a process on every node.


@contextmanager
def kept_up(plan: Plan, config: Config, store: Store) -> Iterator[None]:
    """Needs Ray to be connected."""
    deleted, evicted = set[str](), set[str]()

    def attend() -> None:
        store.sync()
        for key in expired(plan, config, store.local, over=False) - deleted:
            store.remove(store.weights(key))
            deleted.add(key)

    def evict_spent() -> None:
        stages = {step.key for step in plan.steps if step.exports and store.local.done(step.key)}
        if (keys := (spent(plan, store.local) | stages) - evicted) and _evict(keys, store):
            evicted.update(keys)

    with ExitStack() as stack:
        stack.enter_context(every(SECONDS_BETWEEN_SYNCS, attend))
        if store.remote:
            stack.enter_context(every(SECONDS_BETWEEN_EVICTIONS, evict_spent))
        yield
    store.sync()
    if store.remote:
        _evict({SHARED, *plan.writers, *(step.key for step in plan.steps)}, store)


def _evict(keys: set[str], store: Store) -> bool:
    """Whether every node has dropped its copies."""
    answers = on_every_node(type(store).evict, store, keys, seconds=SECONDS_BETWEEN_EVICTIONS)
    return not any(error for _, error in answers)
