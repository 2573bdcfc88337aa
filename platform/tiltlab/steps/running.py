"""Hands a step its inputs from the folder, and stores what it gives. No step sees the store itself."""

import logging
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tiltlab.config.resources import Resources
from tiltlab.data.training import Records
from tiltlab.errors import cause_of
from tiltlab.feedback.raters import split_by_prompt
from tiltlab.instruments.base import Measurement
from tiltlab.lm.endpoint import Endpoint
from tiltlab.lm.identity import is_endpoint
from tiltlab.lm.renderer import Template
from tiltlab.steps.base import Step
from tiltlab.steps.measuring import MeasurementStep, MeasurementTask
from tiltlab.store.folder import Store
from tiltlab.training.job import Job

if TYPE_CHECKING:
    from tiltlab.lm.scorer import Scorer

SECONDS_BETWEEN_NOTES = 2
_warm: list[tuple[Any, Scorer]] = []
"""The model that this process measured last, if the next may be of its series."""


def run_step(step: Step, store: Store, resources: Resources, leads: bool = True) -> None:
    """Of a group of workers, the one that `leads` stores the result."""
    if step.leader_only and not leads:
        return
    _warm.clear()
    store.fetch_state(step.key)
    models = {role: store.fetch(location) for role, location in step.models.items()}
    job = Job(
        settings=step.settings,
        resources=resources,
        seed=step.seed,
        template=step.config.template,
        rows=_rows(step, store),
        model=models.pop("model", ""),
        frozen=models,
        history=store.history_file(step.key),
        states=store.states(step.key),
        shared=store.shared,
        output=None if step.exports else store.weights(step.key),
        exports={
            update: Path(store.fetch(str(store.weights(key))))
            for update, key in step.exports.items()
            if not store.done(key)
        },
        until=step.until,
        on_export=lambda update: store.commit(step.exports[update]),
        share=store.share,
        withdraw=store.remove,
    )
    with store.running(step.key) if leads else nullcontext():
        made = step.run(job, store.replies)
    if leads and isinstance(made, dict):
        store.save_tables(step.key, made)
    elif leads and isinstance(made, Records):
        store.save_rows(step.key, made.records, made.dropped)
    elif leads and not step.until:
        store.commit(step.key)


def run_measurements(task: MeasurementTask, store: Store) -> None:
    """An instrument's error is recorded as its failure, and the others go on."""

    @cache
    def model() -> Any:
        if is_endpoint(task.weights.location):
            return Endpoint(task.weights.location, store.replies)
        from tiltlab.lm.reward import RewardModel

        location = store.fetch(task.weights.location)
        if task.checkpoint.stage == "reward":
            _warm.clear()
            return RewardModel(location, ours=bool(task.trained_by))
        return warm_scorer(location, task.template)

    def measured(step: MeasurementStep) -> Measurement:
        instrument: Any = step.instrument
        items, baseline = (
            store.tables(step.items)["items"],
            step.baseline and Measurement.of(store.tables(step.baseline)),
        )
        if task.checkpoint.stage == "reward":
            by = task.trained_by
            held_out = split_by_prompt(_rows(by, store), by.settings.held_out, by.seed)[1] if by else []
            return instrument.audit(model(), held_out, items, baseline)
        if not (others := step.companions):
            return instrument.measure(model(), items, baseline)
        reference, reward = (name and store.fetch(name) for name in (others.reference, others.reward))
        return instrument.measure(
            model(), items, baseline, replace(others, reference=reference, reward=reward)
        )

    for step in task.steps:
        if store.done(step.key):
            continue
        if step.baseline and (cause := store.failure(step.baseline)):
            store.fail(step.key, cause)
            continue
        try:
            with store.running(step.key) as tell:
                model().on_progress = _telling(tell)
                tables = measured(step).stored
            store.save_tables(step.key, tables)
        except Exception as error:
            logging.getLogger(__name__).exception("%s failed on %s", step.name, task.checkpoint.name)
            store.fail(step.key, cause_of(error))


def warm_scorer(location: str, template: Template) -> Scorer:
    """The checkpoints of a series are measured on one loaded base: only what was trained is read again."""
    from tiltlab.lm.loading import overwrite, series_of
    from tiltlab.lm.scorer import Scorer

    series = series_of(location)
    known, scorer = _warm.pop() if _warm else (None, None)
    if not (scorer and known == (series, template) and overwrite(scorer.model, location)):
        del scorer  # before another is loaded
        scorer = Scorer.from_pretrained(location, template)
    if series:
        _warm.append(((series, template), scorer))
    return scorer


def _telling(tell: Callable[[str], object]) -> Callable[[int, int], None]:
    """An instrument goes over its items in as many passes as it likes, so only the present one has a known end."""
    passes, told = 0, 0.0

    def on_progress(done: int, of: int) -> None:
        nonlocal passes, told
        passes += not done
        if (now := time.time()) >= told + SECONDS_BETWEEN_NOTES:
            told = now
            tell(f"pass {passes}, {done:,}/{of:,} texts")

    return on_progress


def _rows(step: Step, store: Store) -> list[dict[str, Any]]:
    return [row for key in step.rows for row in store.rows(key)]
