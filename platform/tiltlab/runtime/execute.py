"""A study from its design to its report."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial

from rich.console import Console

from tiltlab.config.loading import Design
from tiltlab.data.training import describe_dropped
from tiltlab.errors import RunError
from tiltlab.plan.inputs import Inputs
from tiltlab.plan.prepare import forget_failures, prepare
from tiltlab.plan.progress import list_work
from tiltlab.plan.retention import check_weights_remain, mend, tidy
from tiltlab.plan.trials import TINY_KEY, Plan
from tiltlab.report.files import update_report
from tiltlab.runtime.cluster import connected
from tiltlab.runtime.preflight import check_cluster, check_storage
from tiltlab.runtime.terminal import every, logged, showing_progress
from tiltlab.runtime.upkeep import kept_up
from tiltlab.search import make_plan
from tiltlab.store.folder import FULL, Store
from tiltlab.study.results import Study
from tiltlab.tracking import Mirror

SECONDS_BETWEEN_MIRRORS = 20


@dataclass(frozen=True)
class Outcome:
    study: Study
    tracking: str
    """Where the W&B runs are, or how to send them."""


def execute(design: Design, inputs: Inputs, store: Store) -> Outcome:
    """Computes whatever the folder lacks. Failed steps are in the study's `failures`."""
    config = design.config
    with _blaming_a_full_disk(store), store.locked() as check_lock, logged(store.log_file) as console:
        say = partial(console.print, soft_wrap=True)
        plan = _planned(design, inputs, store, say)
        check_storage(plan, config, store)
        store.fetch(str(store.weights(TINY_KEY)))
        for data in prepare(design, inputs, plan, store, say).data:
            if data.dropped:
                say(f"{data.source}, as {data.use}: left out {describe_dropped(data.dropped)}.")
        with Mirror(store.root, config.wandb) as mirror:
            with every(SECONDS_BETWEEN_MIRRORS, mirror.update):
                plan = _compute(design, inputs, plan, store, console, check_lock)
            tidy(plan, config, store)
            study = Study(store.root)
            update_report(study, say)
    return Outcome(study, mirror.message)


def _compute(
    design: Design, inputs: Inputs, plan: Plan, store: Store, console: Console, check_lock: Callable[[], None]
) -> Plan:
    """In waves. Where results decide what comes next, as in a search, each wave lets the plan go further."""
    config, local, tried = design.config, store.local, set[str]()
    with ExitStack() as stack:
        connect = cache(lambda: stack.enter_context(connected(config.resources.address)))
        while not plan.keys <= tried:
            forget_failures(plan, store, but=tried)
            tried |= plan.keys
            if not all(trial.settled(local) for trial in plan.trials):
                check_weights_remain(plan, store)
                with showing_progress(list_work(plan, local), local, console):
                    connect()
                    from tiltlab.runtime.sweep import sweep  # Ray reads its switches when it is imported.

                    fit = check_cluster(plan, config.resources, store)
                    with kept_up(plan, config, store):
                        sweep(plan, store, fit, check_lock)
            tried |= {step.key for step in plan.steps if local.failure(step.key)}
            plan = make_plan(design, inputs, local)
            prepare(design, inputs, plan, store)
    return plan


def _planned(design: Design, inputs: Inputs, store: Store, say: Callable[[str], None]) -> Plan:
    """Under the lock: until then another command could add results, which decide what is planned."""
    plan = make_plan(design, inputs, store.intact)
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
