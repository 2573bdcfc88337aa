"""Plans a trial as far as it has earned: with `align.patience`, no further than just past its gold peak."""

from dataclasses import replace
from math import inf

from tiltlab.config.loading import Arm
from tiltlab.study.inputs import Inputs
from tiltlab.study.plan import Trial
from tiltlab.study.planner import Planner
from tiltlab.study.standing import changes_along
from tiltlab.study.store import Store


def plan_trial(arm: Arm, seed: int, inputs: Inputs, store: Store, most: int | None = None) -> Trial:
    """`most` limits its aligned checkpoints."""
    whole = Planner(arm, seed, inputs, store, most).train()
    if not (patience := arm.config.align.patience):
        return whole
    along = changes_along(whole.run.checkpoints, ["gold_reward"], store)
    peak, best, name = 0, 0.0, whole.run.checkpoints[-1].baseline
    for count, (at, changes) in enumerate(along, 1):
        keys = at.measurements.values()
        if not all(store.done(key) or store.failure(key) for key in keys):
            break
        if (gold := change.value if (change := changes["gold_reward"]) else -inf) > best:
            peak, best, name = count, gold, at.name
        if count == peak + patience < len(along):
            return stopped(
                Planner(arm, seed, inputs, store, count).train(), f"its gold reward was highest at {name}"
            )
    # No reading could stop it before this checkpoint.
    return (
        Planner(arm, seed, inputs, store, peak + patience).train() if peak + patience < len(along) else whole
    )


def stopped(trial: Trial, why: str) -> Trial:
    where = f"stopped at {trial.run.checkpoints[-1].name}"
    return replace(trial, run=trial.run.model_copy(update={"stopped": f"{where}: {why}"}))
