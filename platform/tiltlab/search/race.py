"""Plans a search. Each decision follows from stored readings alone, so a search resumes by being replayed."""

from collections import defaultdict
from dataclasses import dataclass, field
from math import inf
from statistics import fmean
from typing import Any

import optuna

from tiltlab.config.loading import Arm, Design
from tiltlab.config.search import Range, Search
from tiltlab.plan.inputs import Inputs
from tiltlab.plan.planner import Planner
from tiltlab.plan.trials import Plan, Trial
from tiltlab.search.stopping import judged, plan_trial, stopped
from tiltlab.store.folder import Store
from tiltlab.store.manifest import Choice

RANDOM_FIRST = 4
"""Points that Optuna draws at random before it models the rest."""
type Merit = tuple[float, float]


def plan_search(design: Design, search: Search, inputs: Inputs, store: Store) -> Plan:
    race = _Race(design, search, inputs, store)
    over = _explore(race, design, search) if search.space else race.run(design.arms)
    trials = [trial for trials in race.trials.values() for trial in trials]
    if not over or (inside := judged(trials, search, inputs, store).query("load <= 1")).empty:
        return Plan(trials, over)
    best = inside.loc[inside.gain.idxmax()]
    [trial] = [one for one in race.trials[best.arm] if one.run.seed == best.seed]
    tasks = {task.checkpoint.name: task for task in trial.tasks}
    lineage = [chosen := tasks[best.checkpoint]]
    while baseline := lineage[0].checkpoint.baseline:
        lineage.insert(0, tasks[baseline])
    planner = Planner(race.arms[best.arm], trial.run.seed, inputs, store)
    confirmation = planner.again(lineage, inputs.unseen)
    place = best[["arm", "seed", "checkpoint"]].to_dict()
    choice = Choice(**place, model=str(chosen.weights.step), unseen=confirmation.run.checkpoints)
    return Plan(trials, over, choice, confirmation)


@dataclass
class _Race:
    design: Design
    search: Search
    inputs: Inputs
    store: Store
    arms: dict[str, Arm] = field(default_factory=dict)
    trials: dict[str, list[Trial]] = field(default_factory=dict)
    """Arm → its trial under each seed, as far as it may go."""
    rungs: dict[int, list[Merit]] = field(default_factory=lambda: defaultdict(list))
    """A number of checkpoints → the merit of every arm that has come that far."""

    def run(self, arms: list[Arm]) -> bool:
        """Takes these arms as far as the results allow, and says whether all of them have ended."""
        racing = {arm.name: arm for arm in arms if arm.name not in self.arms}
        self.arms |= racing
        rung = 1 if self.search.asha else None
        while racing:
            for name, arm in racing.items():
                seeds = self.design.config.seeds
                self.trials[name] = [plan_trial(arm, seed, self.inputs, self.store, rung) for seed in seeds]
            if not all(
                trial.settled(self.store) and not trial.sheet
                for name in racing
                for trial in self.trials[name]
            ):
                return False
            if not rung:
                break
            merits = {name: self.merit(name) for name in racing}
            self.rungs[rung] += merits.values()
            bar = sorted(self.rungs[rung])[len(self.rungs[rung]) // 2]
            racing = {
                name: arm for name, arm in racing.items() if self._goes_on(arm, rung, merits[name] >= bar)
            }
            rung *= 2
        return True

    def merit(self, arm: str) -> Merit:
        """Of each seed's best checkpoint, averaged. Any checkpoint inside the budget beats any outside it."""
        found, bests = judged(self.trials[arm], self.search, self.inputs, self.store), []
        for seed in self.design.config.seeds:
            own = found[found.seed == seed]
            bests.append(max(zip((1 - own.load).clip(upper=0), own.gain, strict=True), default=(-inf, -inf)))
        return fmean(best[0] for best in bests), fmean(best[1] for best in bests)

    def _goes_on(self, arm: Arm, rung: int, promoted: bool) -> bool:
        align, trials = arm.config.align, self.trials[arm.name]
        if rung >= align.rounds * len(align.checkpoints) or all(one.failed(self.store) for one in trials):
            return False
        if not promoted:
            why = "it was in the worse half"
            self.trials[arm.name] = [
                one if one.run.stopped or one.failed(self.store) else stopped(one, why) for one in trials
            ]
        return promoted


def _explore(race: _Race, design: Design, search: Search) -> bool:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    at_random = search.sampler == "random"
    sampler = (
        optuna.samplers.RandomSampler(0)
        if at_random
        else optuna.samplers.TPESampler(seed=0, n_startup_trials=RANDOM_FIRST)
    )
    study = optuna.create_study(direction="maximize", sampler=sampler)
    size = search.trials if at_random else search.parallel
    for first in range(0, search.trials, size):
        points = [study.ask() for _ in range(min(size, search.trials - first))]
        arms = [
            design.arm({key: _draw(point, key, values) for key, values in search.space.items()})
            for point in points
        ]
        if not race.run(arms):
            return False
        for point, arm in zip(points, arms, strict=True):
            inside, gain = race.merit(arm.name)
            point.set_constraint("budget", min(-inside, 1e9))
            study.tell(point, gain)
    return True


def _draw(point: optuna.Trial, key: str, values: Range | list[Any]) -> Any:
    if isinstance(values, list):
        return values[point.suggest_categorical(key, range(len(values)))]
    if values.integer:
        return point.suggest_int(key, *map(int, values.ends), log=values.log)
    # Three digits keep an arm's name short, and its key the same on every machine.
    drawn = float(f"{point.suggest_float(key, values.low, values.high, log=values.log):.3g}")
    return min(max(drawn, values.low), values.high)
