"""Which models a plan writes, and which its unfinished work has still to load."""

from collections.abc import Iterator

from tiltlab.study.plan import TRAINED, Plan, Probe, Step, Visit
from tiltlab.study.store import Store


def outputs(step: Step) -> list[str]:
    """The keys of the weights that it writes, in order, as far as the plan takes it."""
    if step.exports:
        return [key for update, key in step.exports.items() if update <= (step.until or update)]
    return [step.key] if step.kind in TRAINED else []


def writers(plan: Plan) -> dict[str, Step]:
    """The key of some weights → the step that trains them."""
    return {key: step for trial in plan.trials for step in trial.steps for key in outputs(step)}


def loaded_by(visit: Visit, probe: Probe) -> list[str]:
    beside = [probe.beside.reference, probe.beside.reward] if probe.beside else []
    return [visit.weights.location, *filter(None, beside)]


def still_needed(plan: Plan, store: Store) -> set[str]:
    """Their locations."""
    return set(_needs(plan, store))


def _needs(plan: Plan, store: Store) -> Iterator[str]:
    for trial in plan.trials:
        for step in trial.steps:
            if not store.done(step.goal):
                yield from (step.model, *step.frozen.values())
    for visit in plan.visits:
        for probe in visit.probes:
            if not store.done(probe.key):
                yield from loaded_by(visit, probe)
