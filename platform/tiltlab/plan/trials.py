"""A study as trials of keyed steps, and what is left of them."""

from dataclasses import dataclass, field
from pathlib import Path

from tiltlab.steps.base import Step
from tiltlab.steps.measuring import MeasurementStep, MeasurementTask
from tiltlab.steps.rows import RowsStep
from tiltlab.store.folder import Store
from tiltlab.store.manifest import Asked, Choice, Run

TINY_KEY = "tiny-model"


@dataclass(frozen=True)
class Trial:
    run: Run
    steps: list[Step]
    tasks: list[MeasurementTask]
    rows: list[RowsStep] = field(default_factory=list)
    sheet: tuple[Path, str] | None = None
    """The file in which it awaits people's ranks, and the key of the samples to rank."""

    @property
    def keys(self) -> list[str]:
        return [step.goal for step in self.steps] + [step.key for task in self.tasks for step in task.steps]

    def failed(self, store: Store) -> bool:
        return any(store.failure(step.key) for step in self.steps if not store.done(step.goal))

    def settled(self, store: Store) -> bool:
        """Whether running it would compute nothing more."""
        return self.failed(store) or all(store.done(key) or store.failure(key) for key in self.keys)


@dataclass(frozen=True)
class Plan:
    """As far as the results so far decide it. Planning again, once these are in, may add to it."""

    arms: list[Trial]
    searched: bool = False
    choice: Choice | None = None
    confirmation: Trial | None = None
    """The search's choice, on the items that it did not see."""
    asked: list[Asked] = field(default_factory=list)

    @property
    def trials(self) -> list[Trial]:
        return [*self.arms, *filter(None, [self.confirmation])]

    @property
    def keys(self) -> set[str]:
        return {key for trial in self.trials for key in trial.keys}

    @property
    def rows(self) -> list[RowsStep]:
        return list({rows.key: rows for trial in self.arms for rows in trial.rows}.values())

    @property
    def steps(self) -> list[Step]:
        """Shared ones once."""
        return list({step.key: step for trial in self.trials for step in trial.steps}.values())

    @property
    def tasks(self) -> list[MeasurementTask]:
        """Shared ones once."""
        return list({task.steps[0].key: task for trial in self.trials for task in trial.tasks}.values())

    @property
    def writers(self) -> dict[str, Step]:
        """The key of some weights → the step that trains them."""
        return {key: step for trial in self.trials for step in trial.steps for key in step.outputs}

    def unmeasured(self, store: Store) -> list[tuple[MeasurementTask, MeasurementStep]]:
        return [(task, step) for task in self.tasks for step in task.steps if not store.done(step.key)]

    def still_needed(self, store: Store) -> set[str]:
        """The locations of the models and code that its unfinished work has still to load."""
        left = (step for trial in self.trials for step in trial.steps if not store.done(step.goal))
        measured = ((task.weights.location, *step.models) for task, step in self.unmeasured(store))
        return {name for names in (*(step.sources for step in left), *measured) for name in names}
