"""The table that ends a command."""

import pandas as pd
from rich import box
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from tiltlab.analysis.causes import Explanation, title_of
from tiltlab.figures.style import short
from tiltlab.findings.causes import causes
from tiltlab.findings.overview import overview
from tiltlab.report.causes import MOST_SOURCES, TOP_ROWS
from tiltlab.study.results import Study
from tiltlab.wording import interval, number

NOTE_STYLES = {
    "failed": "red",
    "unfinished": "yellow",
    "collapse": "red",
    "choice": "bold",
    "cause": "",
    "hold": "",
    "doubt": "",
    "warning": "yellow",
    "caveat": "dim",
    "invalid": "dim",
}


def summary_table(study: Study) -> RenderableType:
    """The findings in a table that fits 80 columns, then the conclusion and what qualifies it."""
    rows = overview(study)
    table = _table()
    for name in rows.columns:
        table.add_column(
            name, overflow="fold", no_wrap=name.startswith(("Metric", "Reading", "Change", "Verdict"))
        )
    titles = []
    for title, *cells in rows.itertuples(index=False):
        table.add_row(Text("" if title in titles else title.replace(" ", "\n"), "bold"), *map(Text, cells))
        titles.append(title)
    notes = [Text(" ".join(study.conclusion), "bold")]
    for found in study.findings:
        if found.kind in NOTE_STYLES and found.statement not in study.conclusion:
            notes.append(
                Text(
                    found.text if found.kind in ("choice", "hold") else found.statement,
                    NOTE_STYLES[found.kind],
                )
            )
    tables = [*[table] * bool(len(rows)), *[_forecast_table(study)] * bool(len(study.forecast))]
    return Group(*(part for one in tables for part in (one, Text())), *notes)


def explanation_table(study: Study, found: Explanation) -> RenderableType:
    sources = _table("Source", "Rows", f"Effect on {title_of(study, found.asked.metric)}", "")
    for row in found.sources.head(MOST_SOURCES).itertuples():
        effect = interval(row.effect, row.low, row.high, signed=True)
        sources.add_row(*map(Text, (short(row.source, 40), f"{row.rows:,}", effect, "blamed" * row.blamed)))
    rows = _table("Row", "Prompt", "Chosen", "Rejected")
    for row in found.rows.head(TOP_ROWS).itertuples():
        texts = (short(" ".join(text.split()), 120) for text in (row.prompt, row.chosen, row.rejected))
        rows.add_row("" if pd.isna(row.row) else str(row.row), *map(Text, texts))
    return Group(sources, Text(), rows, Text(), *(Text(one.text) for one in causes(study, found)))


def _forecast_table(study: Study) -> Table:
    """At the end of each run, averaged over the seeds."""
    ends = study.forecasts.drop_duplicates(["arm", "seed", "metric"], keep="last")
    means = ends.groupby(["metric", "arm"], sort=False)[["value", "low", "high", "measured"]].mean()
    table = _table("Metric", "Arm", "Forecast change", "Measured")
    for metric, own in means.reset_index().groupby("metric", sort=False):
        for place, row in enumerate(own.head(MOST_SOURCES).itertuples()):
            measured = "" if pd.isna(row.measured) else number(row.measured, signed=True)
            cells = row.arm, interval(row.value, row.low, row.high, signed=True), measured
            table.add_row(Text("" if place else title_of(study, str(metric)), "bold"), *map(Text, cells))
    return table


def _table(*header: str) -> Table:
    columns = (Column(Text(name), overflow="fold") for name in header)
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
