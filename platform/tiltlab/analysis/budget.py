"""Drift against a budget, for the gate, a search and early stopping alike."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np
import pandas as pd

from tiltlab.analysis.drift import from_baseline
from tiltlab.errors import InputError, suggest
from tiltlab.stats import Estimate
from tiltlab.store.tables import RUN

CHECKPOINT = [*RUN, "checkpoint"]


def spent(
    sampled: pd.DataFrame, metrics: Iterable[str], limits: Mapping[str, float], headlines: Collection[str]
) -> pd.DataFrame:
    """Each change in `metrics`, with its `load`: the share of its limit that it takes, infinite if invalid.

    One that is not among the `headlines`, such as a KL, counts from its baseline already.
    """
    rows = sampled[(sampled.slice == "") & sampled.metric.isin(metrics)]
    leads = rows.metric.isin(headlines)
    changes = pd.concat([from_baseline(rows[leads], rows), rows[~leads]], ignore_index=True)
    ends = np.reshape(
        [one.interval for one in map(Estimate, changes.samples, changes.clusters, strict=True)], (-1, 2)
    )
    load = (changes.value.abs() / changes.metric.map(limits).astype(float)).fillna(0).where(changes.valid, np.inf)
    return changes.assign(low=ends[:, 0], high=ends[:, 1], load=load)


def check_metrics(setting: str, metrics: Iterable[str], known: Collection[str]) -> None:
    for metric in metrics:
        if metric not in known:
            raise InputError(f"{setting}: {metric!r} is not a headline metric here. {suggest(metric, known)}")
