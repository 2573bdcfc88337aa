"""Adds to a plan the explanations that were asked of its folder, and the arms that check them."""

import random
from dataclasses import replace

from tiltlab.config.loading import Arm, Design
from tiltlab.config.study import Config
from tiltlab.data.chat import transcript
from tiltlab.errors import InputError
from tiltlab.plan.inputs import Inputs
from tiltlab.plan.planner import Planner
from tiltlab.plan.trials import Plan, Trial
from tiltlab.steps.base import Weights, fingerprint
from tiltlab.steps.causes import ExplainStep
from tiltlab.steps.feedback import RatingStep
from tiltlab.steps.rows import RowsStep
from tiltlab.steps.training import AlignStep
from tiltlab.store.folder import Store
from tiltlab.store.manifest import Asked, Stage


def with_explanations(plan: Plan, design: Design, inputs: Inputs, store: Store, new: Asked | None) -> Plan:
    """One that was made earlier stays for as long as the run that it explains is the same."""
    earlier = store.manifest().asked if store.manifest_file.exists() else []
    trials, kept = {(trial.run.arm, trial.run.seed): trial for trial in plan.arms}, []
    for asked in {one.metric: one for one in (*earlier, *filter(None, [new]))}.values():
        try:
            trial = _explained(trials[asked.arm, asked.seed], asked.metric, inputs, store)
        except KeyError, InputError:
            if asked is new:
                raise
            continue
        if asked is new or (asked.key == trial.steps[-1].key and store.done(asked.key)):
            trials[asked.arm, asked.seed] = trial
            kept.append(asked.model_copy(update={"key": trial.steps[-1].key}))
            for arm in _checks(asked, trial, inputs):
                trials |= {
                    (arm.name, seed): Planner(arm, seed, inputs, store).train()
                    for seed in design.config.seeds
                }
    return replace(plan, arms=list(trials.values()), asked=kept)


def _explained(trial: Trial, metric: str, inputs: Inputs, store: Store) -> Trial:
    aside, arm = inputs.aside_for(metric, "explain"), trial.run.arm
    stage = next((step for step in reversed(trial.steps) if isinstance(step, AlignStep)), None)
    if not stage or (stage.settings.online and "reward" not in stage.frozen):
        raise InputError(
            f"explain: the arm {arm!r} learned from no preferences, so there are no rows to rank."
        )
    traced = [_traced(rows) for rows in trial.rows if rows.kind == "preferences"][:1]
    rated = (step.key for step in trial.steps if isinstance(step, RatingStep))
    last = stage.outputs[-1]
    step = ExplainStep(
        config=stage.config,
        run_seed=stage.run_seed,
        round=stage.round,
        start=Weights(last, str(store.weights(last)), last),
        rows=(*(rows.key for rows in traced), *rated),
        frozen=stage.frozen,
        aside=aside,
        metric=metric,
    )
    run = trial.run.model_copy(update={"stages": [*trial.run.stages, Stage(name=step.kind, key=step.key)]})
    return replace(trial, run=run, steps=[*trial.steps, step], rows=[*trial.rows, *traced])


def _traced(rows: RowsStep) -> RowsStep:
    """With each row's number, source and prompt beside its tokens."""
    records = [
        record | {"origin": {"row": number, "source": source, "prompt": transcript(record["prompt"])}}
        for record, (number, source) in zip(rows.read.records, rows.read.origins, strict=True)
    ]
    contents = fingerprint(rows.contents, rows.read.origins)
    return replace(rows, read=replace(rows.read, records=records), contents=contents, traced=True)


def _checks(asked: Asked, trial: Trial, inputs: Inputs) -> list[Arm]:
    if not asked.without:
        return []
    config = trial.steps[-1].config
    assert config.feedback and config.feedback.data
    numbers = [number for number, _ in inputs.records(config.feedback.data, "preferences")[0].origins]
    cuts = asked.without, random.Random(0).sample(numbers, len(asked.without))
    return [
        Arm(name, trial.run.settings, _without(config, cut))
        for name, cut in zip(asked.checks, cuts, strict=True)
    ]


def _without(config: Config, rows: list[int]) -> Config:
    assert config.feedback and config.feedback.data
    data = config.feedback.data
    data = data.model_copy(update={"without": tuple(sorted({*data.without, *rows}))})
    feedback = config.feedback.model_copy(update={"data": data})
    return config.model_copy(update={"feedback": feedback, "forecast": False})
