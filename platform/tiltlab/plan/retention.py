"""Deletes the weights that `resources.keep` lets go, and has damaged steps computed again."""

from tiltlab.config.study import Config
from tiltlab.errors import InputError
from tiltlab.plan.trials import Plan
from tiltlab.store.folder import Store


def spent(plan: Plan, store: Store) -> set[str]:
    """The keys of finished weights that nothing in the plan has still to load."""
    needed = plan.still_needed(store)
    free = {key for key in plan.writers if store.done(key) and str(store.weights(key)) not in needed}
    return free.difference(*map(store.bases, plan.writers.keys() - free))


def kept(plan: Plan, config: Config, over: bool) -> set[str]:
    """The keys of the weights that stay. Until the command is `over`, results may yet add to the plan."""
    keep = "all" if config.until else config.resources.keep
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
    going = unwanted & spent(plan, store) if unwanted else set()
    return going.difference(*map(store.bases, store.dependants(going) - going))


def tidy(plan: Plan, config: Config, store: Store) -> None:
    """At the end of a command. A run that was stopped early will not need its state."""
    for key in expired(plan, config, store.local, over=True):
        store.remove(store.weights(key))
    store.drop_unshared()
    paused = {step.key for step in plan.steps if step.until}
    going_on = {step.key for trial in plan.arms if not trial.run.stopped for step in trial.steps}
    for key in paused - going_on:
        store.remove(store.states(key))


def mend(plan: Plan, store: Store) -> dict[str, str]:
    """Reopens the damaged steps, and gives what is wrong with each."""
    local, writers = store.local, plan.writers
    found = local.damage()
    # A base that is trained again may come out otherwise.
    found = {
        key: f"The step {key} rests on a damaged one." for key in local.dependants(found) if local.done(key)
    } | found
    for key in found:
        store.reopen(key)
    missing = (found.keys() & writers.keys()) | _never_to_come(plan, local)
    while missing:
        for key in missing:  # Only its whole stage writes a checkpoint, and that stage may need others.
            store.reopen(writers[key].key)
            store.reopen(writers[key].goal)
        missing = _never_to_come(plan, local)
    return found


def _never_to_come(plan: Plan, store: Store) -> set[str]:
    """The weights that are needed and not done, though their stage is."""
    needed = plan.still_needed(store)
    return {
        key
        for key, step in plan.writers.items()
        if str(store.weights(key)) in needed and store.done(step.goal) and not store.done(key)
    }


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
