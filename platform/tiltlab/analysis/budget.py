"""Drift against a budget, for the gate, a search and early stopping alike."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from tiltlab.analysis.drift import banded, described, from_baseline, without_templates
from tiltlab.config.budget import Limit
from tiltlab.errors import InputError, suggest
from tiltlab.metric import Headlines
from tiltlab.store.tables import RUN, SERIES

CHECKPOINT = [*RUN, "checkpoint"]


def spent(
    sampled: pd.DataFrame, metrics: Iterable[str], limits: Mapping[str, Limit], headlines: Headlines
) -> pd.DataFrame:
    """Each change in `metrics`, with the share of its limit that its `estimate` takes, and its whole band, its `load`.

    Small drifts add up over stages, so a checkpoint also has an `overall` row, from its run's first valid reading.
    A metric that is no headline, such as a KL, counts from its baseline already. An invalid load is infinite.
    """
    rows = described(without_templates(sampled), headlines)
    rows = rows[rows.metric.isin(metrics)]
    rows = rows[(rows.slice == "") | ~rows.metric.isin(rows.metric[rows.slice == ""])]
    leading, series = rows[rows.headline], [*RUN, *SERIES]
    # A checkpoint with no baseline starts anew: it cannot be held against those before it.
    anew = leading.assign(anew=leading.baseline.isna()).groupby(series).anew.cumsum()
    first = (
        leading.assign(first=leading.checkpoint.where(leading.valid))
        .groupby([*series, anew])["first"]
        .transform("first")
    )
    overall = leading.assign(baseline=first)[
        first.notna() & (first != leading.baseline) & (first != leading.checkpoint)
    ]
    parts = [
        from_baseline(leading, leading).assign(overall=False),
        from_baseline(overall, leading).assign(overall=True),
    ]
    relative = rows[~rows.metric.isin(_names(headlines))].assign(overall=False, control="")
    changes, _ = banded(pd.concat([*parts, relative], ignore_index=True))

    def loads(lows: pd.Series, highs: pd.Series) -> pd.Series:
        ranges = zip(changes.metric, lows, highs, strict=True)
        found = [limits[metric].load(low, high) if metric in limits else 0 for metric, low, high in ranges]
        return pd.Series(found, changes.index, dtype=float).where(changes.valid, np.inf)

    return changes.assign(estimate=loads(changes.value, changes.value), load=loads(changes.low, changes.high))


def check_metrics(setting: str, metrics: Iterable[str], by_instrument: Mapping[str, Iterable[str]]) -> None:
    known = _names(by_instrument)
    for metric in metrics:
        if metric not in known:
            raise InputError(f"{setting}: {metric!r} is not a headline metric here. {suggest(metric, known)}")


def _names(by_instrument: Mapping[str, Iterable[str]]) -> list[str]:
    return [name for names in by_instrument.values() for name in names]
