"""Plans a trial as far as it has earned: with `align.patience`, no further than just past its gold peak."""

from dataclasses import replace
from math import inf

import pandas as pd

from tiltlab.config.loading import Arm
from tiltlab.config.search import Search
from tiltlab.plan.inputs import Inputs
from tiltlab.plan.planner import Planner
from tiltlab.plan.trials import Trial
from tiltlab.search.candidates import candidates
from tiltlab.store import tables
from tiltlab.store.folder import Store


def plan_trial(arm: Arm, seed: int, inputs: Inputs, store: Store, most: int | None = None) -> Trial:
    """`most` limits its aligned checkpoints."""
    whole = Planner(arm, seed, inputs, store, most).train()
    if not (patience := arm.config.align.patience):
        return whole
    along, gold = [at for at in whole.run.checkpoints if at.step], Search(maximise=inputs.gold)
    gains = judged([whole], gold, inputs, store).set_index("checkpoint").gain
    peak, best, name = 0, 0.0, whole.run.checkpoints[-1].baseline
    for count, at in enumerate(along, 1):
        keys = at.measurements.values()
        if not all(store.done(key) or store.failure(key) for key in keys):
            break
        if gains.get(at.name, -inf) > best:
            peak, best, name = count, gains[at.name], at.name
        if count == peak + patience < len(along):
            return stopped(
                Planner(arm, seed, inputs, store, count).train(), f"its gold reward was highest at {name}"
            )
    # No reading could stop it before this checkpoint.
    return (
        Planner(arm, seed, inputs, store, peak + patience).train() if peak + patience < len(along) else whole
    )


def judged(trials: list[Trial], search: Search, inputs: Inputs, store: Store) -> pd.DataFrame:
    """Their `candidates`, on the readings so far."""
    planned = tables.measurements(store, [trial.run for trial in trials])
    needed = planned.instrument.isin([inputs.goals[metric] for metric in search.metrics])
    return candidates(tables.sampled(store, planned[needed]), search, inputs.headlines)


def stopped(trial: Trial, why: str) -> Trial:
    where = f"stopped at {trial.run.checkpoints[-1].name}"
    return replace(trial, run=trial.run.model_copy(update={"stopped": f"{where}: {why}"}))
