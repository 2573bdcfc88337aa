"""The findings as one small table, for the terminal and for notebooks."""

import math
from statistics import fmean

import numpy as np
import pandas as pd

from tiltlab.analysis.comparisons import Comparison, least_detectable
from tiltlab.analysis.headline import Headline
from tiltlab.analysis.results import Results
from tiltlab.wording import interval, number

ROWS_A_METRIC = 4
type Cells = tuple[str, str, str, str]


def overview(results: Results) -> pd.DataFrame:
    """Each headline metric's largest comparisons; or else that it held still, its level, or `invalid`.

    Metrics go by their names in the tables and the budget, which are shorter than their titles.
    """
    metrics, rows = [headline.metric for headline in results.headlines], []
    for headline, comparisons in results.comparisons.items():
        name = headline.metric + (f" {headline.dataset}" if metrics.count(headline.metric) > 1 else "")
        rows += [
            (name, *cells)
            for cells in _moved(comparisons) or _still(comparisons) or _levels(results, headline)
        ]
    table = pd.DataFrame(rows, columns=["Metric", "Of", "Reading", "Against", "Change (95% interval)"])
    return table.loc[:, (table != "").any()]


def _moved(comparisons: list[Comparison]) -> list[Cells]:
    moved = sorted((one for one in comparisons if one.moved), key=lambda one: -abs(one.value))
    effects = [one for one in moved if one.kind != "drift"][: ROWS_A_METRIC // 2]
    drift = [one for one in moved if one.kind == "drift"][: ROWS_A_METRIC - len(effects)]
    rows = [
        (_subject(one), _reading(one), one.against, interval(one.value, one.low, one.high, signed=True))
        for one in effects + drift
    ]
    return rows + [(f"and {len(moved) - len(rows)} more", "", "", "")] * (len(moved) > len(rows))


def _still(comparisons: list[Comparison]) -> list[Cells]:
    drift = [one for one in comparisons if one.kind == "drift"]
    latest = [one for one in drift if one.against == drift[0].against]
    if not latest:
        return []
    detectable = least_detectable(latest)
    verdict = "none" if math.isnan(detectable) else f"none found (±{number(detectable)})"
    if len(latest) == 1:
        return [(_subject(latest[0]), _reading(latest[0]), latest[0].against, verdict)]
    mean = fmean(one.end for one in latest)
    reading = number(mean, like=np.fmax(abs(mean), detectable))
    return [(f"mean of {len(latest)}", reading, latest[0].against, verdict)]


def _levels(results: Results, headline: Headline) -> list[Cells]:
    readings, drift = headline.of(results.readings), headline.of(results.drift)
    readings = readings.assign(shared=readings.duplicated(["checkpoint", "value"], keep=False))
    valid, rows = readings[readings.valid].drop_duplicates(["checkpoint", "value"]), []
    for row in valid.tail(ROWS_A_METRIC).itertuples():
        run = (
            "" if row.shared or len(results.manifest.runs) == 1 else f"{results.run_name(row.arm, row.seed)} "
        )
        if drift.empty:
            rows.append((run + row.checkpoint, interval(row.value, row.low, row.high), "", ""))
        else:
            rows.append((run + row.checkpoint, number(row.value), "", "cannot be told"))
    return rows or [("", "invalid", "", "")]


def _reading(one: Comparison) -> str:
    return "" if math.isnan(one.end) else number(one.end, like=max(abs(one.end), abs(one.low), abs(one.high)))


def _subject(one: Comparison) -> str:
    if one.seeds > 1:
        return f"{one.subject or one.stage}, {one.seeds} seeds"
    return one.checkpoint if one.between_models else f"{one.subject} {one.checkpoint}".strip()
