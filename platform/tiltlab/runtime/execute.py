"""A study from its design to its report."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache

from rich.console import Console

from tiltlab.config.loading import Design
from tiltlab.data.training import describe_dropped
from tiltlab.report import write_report
from tiltlab.runtime.cluster import connected
from tiltlab.runtime.terminal import every, logged, showing_progress
from tiltlab.study.inputs import Inputs
from tiltlab.study.plan import Plan
from tiltlab.study.planning import make_plan
from tiltlab.study.prepare import forget_failures, prepare
from tiltlab.study.progress import list_work
from tiltlab.study.results import Study
from tiltlab.study.store import Store
from tiltlab.tracking import Mirror

SECONDS_BETWEEN_MIRRORS = 20


@dataclass(frozen=True)
class Outcome:
    study: Study
    tracking: str
    """Where the W&B runs are, or how to send them."""


def execute(design: Design, inputs: Inputs, plan: Plan, store: Store) -> Outcome:
    """Computes whatever the folder lacks. Failed steps are in the study's `failures`."""
    with store.locked(), logged(store.log_file) as console:
        for data in prepare(design, inputs, plan, store).data:
            if data.dropped:
                console.print(
                    f"{data.source}, as {data.use}: left out {describe_dropped(data.dropped)}.",
                    soft_wrap=True,
                )
        with Mirror(store.root, design.config.wandb) as mirror:
            with every(SECONDS_BETWEEN_MIRRORS, mirror.update):
                _compute(design, inputs, plan, store, console)
            study = Study(store.root)
            write_report(study)
    return Outcome(study, mirror.message)


def _compute(design: Design, inputs: Inputs, plan: Plan, store: Store, console: Console) -> None:
    """In waves. Where results decide what comes next, as in a search, each wave lets the plan go further."""
    resources, tried = design.config.resources, set[str]()
    with ExitStack() as stack:
        connect = cache(lambda: stack.enter_context(connected(resources.address)))
        while not plan.keys <= tried:
            forget_failures(plan, store, but=tried)
            tried |= plan.keys
            if not all(trial.settled(store) for trial in plan.trials):
                with showing_progress(list_work(plan, store), store, console):
                    connect()
                    from tiltlab.runtime.sweep import sweep  # Ray reads its switches when it is imported.

                    sweep(plan, store, resources)
            tried |= {step.key for step in plan.steps if store.failure(step.key)}
            plan = make_plan(design, inputs, store)
            prepare(design, inputs, plan, store)
