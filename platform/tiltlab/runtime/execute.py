"""A study from its design to its report."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial

from rich.console import Console

from tiltlab.config.loading import Design
from tiltlab.data.training import describe_dropped
from tiltlab.errors import RunError
from tiltlab.plan.following import Follower
from tiltlab.plan.inputs import Inputs
from tiltlab.plan.prepare import forget_failures, prepare
from tiltlab.plan.progress import stored_work
from tiltlab.plan.retention import check_weights_remain, mend, tidy
from tiltlab.plan.trials import TINY_KEY, Plan
from tiltlab.report.files import update_report
from tiltlab.runtime.cluster import connected
from tiltlab.runtime.preflight import check_cluster, check_storage
from tiltlab.runtime.terminal import every, logged, showing_progress
from tiltlab.runtime.upkeep import kept_up
from tiltlab.search import make_plan
from tiltlab.store.folder import FULL, Store
from tiltlab.store.manifest import Asked
from tiltlab.study.results import Study
from tiltlab.tracking import Mirror

SECONDS_BETWEEN_MIRRORS = 20


@dataclass(frozen=True)
class Outcome:
    study: Study
    tracking: str
    """Where the W&B runs are, or how to send them."""


def execute(
    design: Design, inputs: Inputs, store: Store, follower: Follower | None = None, asked: Asked | None = None
) -> Outcome:
    """Computes whatever the folder lacks. Failed steps are in the study's `failures`.

    With a `follower`, it goes on until the runs that it follows have ended.
    """
    config = design.config
    planning = follower.plan if follower else partial(make_plan, design, inputs, asked=asked)
    with _blaming_a_full_disk(store), store.locked() as check_lock, logged(store.log_file) as console:
        say = partial(console.print, soft_wrap=True)
        if follower:
            follower.say = say
        plan = _planned(planning, store, say)
        check_storage(plan, config, store)
        store.fetch(str(store.weights(TINY_KEY)))
        for data in prepare(design, inputs, plan, store, say).data:
            if data.dropped:
                say(f"{data.source}, as {data.use}: left out {describe_dropped(data.dropped)}.")
        with Mirror(store.root, config.wandb) as mirror:
            with every(SECONDS_BETWEEN_MIRRORS, mirror.update), ExitStack() as stack:
                connect = cache(lambda: stack.enter_context(connected(config.resources.address)))
                compute = partial(
                    _compute, design, inputs, planning, store, console, check_lock, connect, set()
                )
                while follower:
                    follower.remember(store)
                    plan = compute(plan)
                    if not follower.growing:
                        break
                    update_report(Study(store.root), say)
                    store.sync()
                    say(f"Report so far: {store.root / 'report.html'}")
                    follower.wait()
                    check_lock()
                    prepare(design, inputs, plan := planning(store.local), store, say)
                plan = compute(plan)
            tidy(plan, config, store)
            study = Study(store.root, store)
            mirror.conclude()
            update_report(study, say)
    return Outcome(study, mirror.message)


def _compute(
    design: Design,
    inputs: Inputs,
    planning: Callable[[Store], Plan],
    store: Store,
    console: Console,
    check_lock: Callable[[], None],
    connect: Callable[[], None],
    tried: set[str],
    plan: Plan,
) -> Plan:
    """In waves. Where results decide what comes next, as in a search, each wave lets the plan go further."""
    config, local = design.config, store.local
    while not plan.keys <= tried:
        forget_failures(plan, store, but=tried)
        tried |= plan.keys
        if not all(trial.settled(local) for trial in plan.trials):
            check_weights_remain(plan, store)
            with showing_progress(stored_work(plan, local), local, console):
                connect()
                from tiltlab.runtime.sweep import sweep  # Ray reads its switches when it is imported.

                fit = check_cluster(plan, config, store)
                with kept_up(plan, config, store):
                    sweep(plan, store, fit, check_lock)
        tried |= {step.key for step in plan.steps if local.failure(step.key)}
        plan = planning(local)
        prepare(design, inputs, plan, store)
    return plan


def _planned(planning: Callable[[Store], Plan], store: Store, say: Callable[[str], None]) -> Plan:
    """Under the lock: until then another command could add results, which decide what is planned."""
    plan = planning(store.intact)
    for damage in mend(plan, store).values():
        say(f"{damage} It is computed again.")
    return plan


@contextmanager
def _blaming_a_full_disk(store: Store) -> Iterator[None]:
    """Whichever library meets it first has an error of its own."""
    try:
        yield
    except Exception as error:
        if store.full:
            raise RunError(f"{store.root}: {FULL}") from error
        raise
