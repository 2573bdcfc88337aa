"""How far a study has come, read from its folder."""

from collections.abc import Mapping
from dataclasses import dataclass

from tiltlab.plan.trials import Plan
from tiltlab.steps.base import Counts
from tiltlab.store.folder import Store
from tiltlab.wording import listed, stage_title

# Costs are in tokens read by one forward pass. They are rough, and serve only to estimate times.
TOKENS_PER_ITEM = 40


@dataclass(frozen=True)
class Work:
    key: str
    goal: str
    label: str
    steps: int
    cost: float
    model: str
    """The location of the weights that it runs."""
    rows: int
    subject: str = ""
    """What tells it from other work with its label."""

    def steps_done(self, store: Store) -> int:
        return self.steps if store.done(self.goal) else min(store.steps_logged(self.key), self.steps - 1)


def list_work(plan: Plan, counts: Mapping[str, Counts]) -> list[Work]:
    """`counts` are those of the plan's rows, by key."""
    sizes = dict(counts)
    work = []
    for step in plan.steps:
        rows, tokens = map(sum, zip(*(sizes[key] for key in step.rows), strict=True))
        sizes[step.key] = step.made((rows, tokens))
        effort = step.effort((rows, tokens))
        work.append(Work(step.key, step.goal, stage_title(step.kind), *effort, step.start.location, rows))
    for task in plan.tasks:
        for one in task.steps:
            cost, subject = TOKENS_PER_ITEM * one.size, f"{one.name} of {task.checkpoint.name}"
            work.append(
                Work(one.key, one.key, "Measuring", 1, cost, task.weights.location, one.size, subject)
            )
    return work


def stored_work(plan: Plan, store: Store) -> list[Work]:
    """Needs the plan's rows to be in the store."""
    counts = {rows.key: store.counts(rows.key) for rows in plan.rows}
    return list_work(plan, {key: (own["rows"], own["tokens"]) for key, own in counts.items()})


def activities(work: list[Work], store: Store) -> dict[str, str]:
    """For each label with work left: what of it is running and how far that is, or else what it waits for."""
    left = [part for part in work if not (store.done(part.goal) or store.failure(part.key))]
    running: dict[str, list[str]] = {}
    for part in left:
        if (note := store.activity(part.key)) is not None:
            running.setdefault(part.label, []).append(": ".join(filter(None, [part.subject, note])))
    waits = f"waiting for {listed(running)}" if running else "waiting for a worker to start"
    return {part.label: waits for part in left} | {
        label: f"running {listed(filter(None, notes), most=3)}".strip() for label, notes in running.items()
    }
