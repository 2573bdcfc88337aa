"""Runs the instruments on one checkpoint, and stores what they give."""

import logging
from functools import cache
from typing import Any

import pandas as pd

from tiltlab.errors import cause_of
from tiltlab.feedback.raters import split_by_prompt
from tiltlab.instruments.base import Measurement
from tiltlab.instruments.behaviour.audit import audit
from tiltlab.lm.endpoint import Endpoint
from tiltlab.lm.identity import is_endpoint
from tiltlab.study.plan import Probe, Visit
from tiltlab.study.store import Store


def measure_visit(visit: Visit, store: Store) -> None:
    """An instrument's error is recorded as its failure, and the others go on."""

    @cache
    def model() -> Any:
        if is_endpoint(visit.weights.location):
            return Endpoint(visit.weights.location, store.root / "replies")
        from tiltlab.lm.scorer import Scorer

        return Scorer.from_pretrained(visit.weights.location, visit.template)

    def measured(probe: Probe) -> Measurement:
        instrument: Any = probe.instrument
        items, baseline = (
            store.items(probe.items),
            store.measurement(probe.baseline) if probe.baseline else None,
        )
        if visit.checkpoint.stage == "reward" and baseline:
            return _audit(visit, store, items, baseline, instrument.data.name)
        return instrument.measure(model(), items, baseline, *filter(None, [probe.beside]))

    for probe in visit.probes:
        if store.done(probe.key):
            continue
        if probe.baseline and (cause := store.failure(probe.baseline)):
            store.fail(probe.key, cause)
            continue
        try:
            store.save_measurement(probe.key, measured(probe))
        except Exception as error:
            logging.getLogger(__name__).exception("%s failed on %s", probe.name, visit.checkpoint.name)
            store.fail(probe.key, cause_of(error))


def _audit(visit: Visit, store: Store, items: pd.DataFrame, policy: Measurement, dataset: str) -> Measurement:
    from tiltlab.lm.reward import RewardModel

    held_out: list[dict[str, Any]] = []
    if step := visit.trained_by:
        rankings = [row for key in step.rows for row in store.rows(key)]
        _, held_out = split_by_prompt(rankings, step.settings.held_out, step.seed)
    return audit(RewardModel(visit.weights.location, ours=bool(step)), held_out, items, policy, dataset)
