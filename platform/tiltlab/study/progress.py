"""How far a study has come, read from its folder."""

from dataclasses import dataclass

from tiltlab.study.plan import Plan, Step
from tiltlab.study.store import Store

# Costs are in tokens read by one forward pass. They are rough, and serve only to estimate the time left.
TRAINING_PASSES = 3
TOKENS_PER_MEASUREMENT = 4000
LABELS = {"sft": "SFT", "samples": "Sampling", "feedback": "Rating", "reward": "Reward model"}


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
    sizes = {rows.key: store.counts(rows.key) for rows in plan.rows}
    work = []
    for step in plan.steps:
        if step.kind in ("samples", "feedback"):
            sizes[step.key] = _sampled(step, sizes[step.rows[0]])
        rows, tokens = (sum(sizes[key][count] for key in step.rows) for count in ("rows", "tokens"))
        work.append(
            Work(
                step.key,
                step.goal,
                LABELS.get(step.kind, step.kind.upper()),
                *_steps_and_cost(step, rows, tokens),
            )
        )
    probes = (probe for visit in plan.visits for probe in visit.probes)
    return work + [Work(probe.key, probe.key, "Measuring", 1, TOKENS_PER_MEASUREMENT) for probe in probes]


def _sampled(step: Step, source: dict[str, int]) -> dict[str, int]:
    if step.kind == "feedback":
        return source
    answers = step.settings.answers * step.config.align.max_answer_tokens // 2
    return {
        "rows": step.settings.prompts,
        "tokens": step.settings.prompts * (source["tokens"] // source["rows"] + answers),
    }


def _steps_and_cost(step: Step, rows: int, tokens: int) -> tuple[int, float]:
    settings, length = step.settings, tokens / rows
    match step.kind:
        case "samples":
            return 1, _sampled(step, {"rows": rows, "tokens": tokens})["tokens"]
        case "feedback":
            return 1, 0
        case "dpo":
            updates = step.until or settings.updates
            return updates, updates * settings.batch_size * length * (1 + TRAINING_PASSES)
        case "ppo" | "rloo" | "grpo":
            updates = step.until or settings.updates
            episode = length / settings.answers + settings.max_answer_tokens / 2
            passes = 4 + 2 * TRAINING_PASSES * settings.epochs
            return updates, updates * settings.episodes * episode * passes
    steps = settings.total_steps(rows - int(getattr(settings, "held_out", 0) * rows))
    return steps, steps * settings.batch_size * length * TRAINING_PASSES
