"""Deletes the weights that `resources.keep` lets go, and has cut-off steps computed again."""

from tiltlab.config.study import Config
from tiltlab.errors import InputError
from tiltlab.plan.trials import Plan
from tiltlab.store.folder import Store


def spent(plan: Plan, store: Store) -> set[str]:
    """The keys of finished weights that nothing in the plan has still to load."""
    needed = plan.still_needed(store)
    return {key for key in plan.writers if store.done(key) and str(store.weights(key)) not in needed}


def kept(plan: Plan, config: Config, over: bool) -> set[str]:
    """The keys of the weights that stay. Until the command is `over`, results may yet add to the plan."""
    keep = config.resources.keep
    waves = config.search or any(step.config.align.patience for step in plan.steps)
    if keep == "all" or (waves and not over):
        return set(plan.writers)
    keys = {plan.choice.model} if plan.choice else set()
    for trial in plan.arms:
        if keep == "final" or trial.sheet:  # People's rankings will start another round.
            keys |= {key for step in trial.steps for key in step.outputs[-1:]}
        if keep == "final" and trial.run.stopped and (patience := trial.steps[-1].config.align.patience):
            aligned = [key for step in trial.steps if step.exports for key in step.outputs]
            keys |= set(aligned[-1 - patience : -patience])  # the peak
    return keys


def expired(plan: Plan, config: Config, store: Store, over: bool) -> set[str]:
    """The keys of the weights to delete now. `store` is only read."""
    unwanted = plan.writers.keys() - kept(plan, config, over)
    return unwanted & spent(plan, store) if unwanted else set()


def tidy(plan: Plan, config: Config, store: Store) -> None:
    """At the end of a command. A run that was stopped early will not need its state."""
    for key in expired(plan, config, store.local, over=True):
        store.remove(store.weights(key))
    paused = {step.key for step in plan.steps if step.until}
    going_on = {step.key for trial in plan.arms if not trial.run.stopped for step in trial.steps}
    for key in paused - going_on:
        store.remove(store.states(key))


def mend(plan: Plan, store: Store) -> list[str]:
    """Reopens the steps whose files have been cut off, and gives their keys."""
    if store.remote:  # An object is written whole or not at all.
        return []
    tables = {key for task in plan.tasks for step in task.steps for key in (step.key, step.items)}
    tables |= {key for step in plan.steps for key in step.rows}
    reopened = sorted(filter(store.damaged, tables))
    for key in reopened:
        store.reopen(key)
    trained_by = plan.writers
    while damaged := list(filter(store.damaged, _awaited(plan, store))):
        for key in damaged:
            for part in (trained_by[key].key, trained_by[key].goal, key):
                store.reopen(part)
        reopened += damaged
    return reopened


def check_weights_remain(plan: Plan, store: Store) -> None:
    """Training again would not do: on GPUs it gives other weights than those that were measured."""
    for key in _awaited(plan, store.local):
        if not store.has_weights(key):
            raise InputError(
                f"This needs the weights of {key}, which have been deleted from {store}. "
                "Run it with another --out; `resources.keep=all` keeps them."
            )


def _awaited(plan: Plan, store: Store) -> list[str]:
    needed = plan.still_needed(store)
    return [key for key in plan.writers if str(store.weights(key)) in needed and store.done(key)]
