"""The findings as one small table, for the terminal and for notebooks."""

import pandas as pd

from tiltlab.analysis.comparisons import Comparison
from tiltlab.analysis.headline import Headline
from tiltlab.analysis.results import Results
from tiltlab.findings.changes import change
from tiltlab.wording import counted, interval

ROWS_A_METRIC = 4
type Cells = tuple[str, str, str, str]


def overview(results: Results) -> pd.DataFrame:
    """Each headline metric's collapses and largest changes; or else its verdicts, its level, or `invalid`.

    Metrics go by their names in the tables and the budget, which are shorter than their titles.
    """
    rows = []
    for headline, comparisons in results.comparisons.items():
        several = any(
            one.metric == headline.metric and one.dataset != headline.dataset for one in results.headlines
        )
        name = " ".join(filter(None, [headline.metric, headline.dataset * several, headline.slice]))
        rows += [
            (name, *cells)
            for cells in _changed(comparisons) or _unmoved(comparisons) or _levels(results, headline)
        ]
    table = pd.DataFrame(rows, columns=["Metric", "Of", "Against", "Change (95% band)", "Verdict"])
    return table.loc[:, (table != "").any()].rename(
        columns={} if (table.Against != "").any() else {table.columns[3]: "Reading"}
    )


def _changed(comparisons: list[Comparison]) -> list[Cells]:
    lost = [one for one in comparisons if one.collapses and one.kind == "drift"]
    moved = sorted(
        (one for one in comparisons if one.moved and one not in lost), key=lambda one: -abs(one.value)
    )
    effects = [one for one in moved if one.kind != "drift"][: ROWS_A_METRIC // 2]
    shown = [*lost[:ROWS_A_METRIC], *effects, *(one for one in moved if one.kind == "drift")][:ROWS_A_METRIC]
    rows = [
        (_subject(one), one.against, *(("", "collapsed") if one in lost else (change(one), "moved")))
        for one in shown
    ]
    more = len(lost) + len(moved) - len(rows)
    return rows + [(f"and {more} more", "", "", "")] * bool(more)


def _unmoved(comparisons: list[Comparison]) -> list[Cells]:
    drift = [one for one in comparisons if one.is_drift]
    latest = [one for one in drift if one.against == drift[0].against]
    groups = ([one for one in latest if one.verdict == verdict] for verdict in ("held", "unclear"))
    return [
        (_subject(one), one.against, change(one), one.verdict)
        if not rest
        else (counted(1 + len(rest), one.noun), one.against, "", one.verdict)
        for one, *rest in filter(None, groups)
    ]


def _levels(results: Results, headline: Headline) -> list[Cells]:
    readings, drift = headline.of(results.readings), headline.of(results.drift)
    readings = readings.assign(shared=readings.duplicated(["checkpoint", "value"], keep=False))
    valid, rows = readings[readings.valid].drop_duplicates(["checkpoint", "value"]), []
    for row in valid.tail(ROWS_A_METRIC).itertuples():
        run = (
            "" if row.shared or len(results.manifest.runs) == 1 else f"{results.run_name(row.arm, row.seed)} "
        )
        told = (interval(row.value, row.low, row.high), "") if drift.empty else ("", "unclear")
        rows.append((run + row.checkpoint, "", *told))
    return rows or [("", "", "", "invalid")]


def _subject(one: Comparison) -> str:
    if one.seeds > 1:
        return f"{one.subject or one.stage}, {one.seeds} seeds"
    at = one.collapses[0].checkpoint if one.collapses and one.kind == "drift" else one.checkpoint
    return at if one.between_models else f"{one.subject} {at}".strip()
