"""How far a study has come, read from its folder."""

from dataclasses import dataclass
from operator import itemgetter

from tiltlab.plan.trials import Plan
from tiltlab.store.folder import Store
from tiltlab.wording import stage_title

# Costs are in tokens read by one forward pass. They are rough, and serve only to estimate the time left.
TOKENS_PER_MEASUREMENT = 4000


@dataclass(frozen=True)
class Work:
    key: str
    goal: str
    label: str
    steps: int
    cost: float

    def steps_done(self, store: Store) -> int:
        return self.steps if store.done(self.goal) else min(store.steps_logged(self.key), self.steps - 1)


def list_work(plan: Plan, store: Store) -> list[Work]:
    """Needs the plan's rows to be in the store."""
    sizes = {rows.key: itemgetter("rows", "tokens")(store.counts(rows.key)) for rows in plan.rows}
    work = []
    for step in plan.steps:
        rows, tokens = map(sum, zip(*(sizes[key] for key in step.rows), strict=True))
        sizes[step.key] = step.made((rows, tokens))
        work.append(Work(step.key, step.goal, stage_title(step.kind), *step.effort((rows, tokens))))
    keys = (step.key for task in plan.tasks for step in task.steps)
    return work + [Work(key, key, "Measuring", 1, TOKENS_PER_MEASUREMENT) for key in keys]
