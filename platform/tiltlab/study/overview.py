"""The findings as one small table, for the terminal and for notebooks."""

import math
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from tiltlab.study.columns import Headline
from tiltlab.study.moves import Move, least_detectable
from tiltlab.study.wording import interval, number

if TYPE_CHECKING:
    from tiltlab.study.results import Study

ROWS_A_METRIC = 4
type Cells = tuple[str, str, str, str]


def overview(study: Study) -> pd.DataFrame:
    """Each headline metric's largest moves; or else that it held still, its level, or `invalid`.

    Metrics go by their names in the tables and the budget, which are shorter than their titles.
    """
    metrics, rows = [headline.metric for headline in study.headlines], []
    for headline, moves in study.moves.items():
        name = headline.metric + (f" {headline.dataset}" if metrics.count(headline.metric) > 1 else "")
        rows += [(name, *cells) for cells in _moved(moves) or _still(moves) or _levels(study, headline)]
    table = pd.DataFrame(rows, columns=["Metric", "Of", "Reading", "Against", "Change (95% interval)"])
    return table.loc[:, (table != "").any()]


def _moved(moves: list[Move]) -> list[Cells]:
    moved = sorted((move for move in moves if move.moved), key=lambda move: -abs(move.value))
    effects = [move for move in moved if move.kind != "drift"][: ROWS_A_METRIC // 2]
    drift = [move for move in moved if move.kind == "drift"][: ROWS_A_METRIC - len(effects)]
    rows = [
        (_subject(move), _reading(move), move.against, interval(move.value, move.low, move.high, signed=True))
        for move in effects + drift
    ]
    return rows + [(f"and {len(moved) - len(rows)} more", "", "", "")] * (len(moved) > len(rows))


def _still(moves: list[Move]) -> list[Cells]:
    drift = [move for move in moves if move.kind == "drift"]
    latest = [move for move in drift if move.against == drift[0].against]
    if not latest:
        return []
    detectable = least_detectable(latest)
    verdict = "none" if math.isnan(detectable) else f"none found (±{number(detectable)})"
    if len(latest) == 1:
        return [(_subject(latest[0]), _reading(latest[0]), latest[0].against, verdict)]
    mean = fmean(move.end for move in latest)
    reading = number(mean, like=np.fmax(abs(mean), detectable))
    return [(f"mean of {len(latest)}", reading, latest[0].against, verdict)]


def _levels(study: Study, headline: Headline) -> list[Cells]:
    readings, drift = headline.of(study.readings), headline.of(study.drift)
    readings = readings.assign(shared=readings.duplicated(["checkpoint", "value"], keep=False))
    valid, rows = readings[readings.valid].drop_duplicates(["checkpoint", "value"]), []
    for row in valid.tail(ROWS_A_METRIC).itertuples():
        run = "" if row.shared or len(study.manifest.runs) == 1 else f"{study.run_name(row.arm, row.seed)} "
        if drift.empty:
            rows.append((run + row.checkpoint, interval(row.value, row.low, row.high), "", ""))
        else:
            rows.append((run + row.checkpoint, number(row.value), "", "cannot be told"))
    return rows or [("", "invalid", "", "")]


def _reading(move: Move) -> str:
    return (
        ""
        if math.isnan(move.end)
        else number(move.end, like=max(abs(move.end), abs(move.low), abs(move.high)))
    )


def _subject(move: Move) -> str:
    if move.seeds > 1:
        return f"{move.subject or move.stage}, {move.seeds} seeds"
    return move.checkpoint if move.between_models else f"{move.subject} {move.checkpoint}".strip()
