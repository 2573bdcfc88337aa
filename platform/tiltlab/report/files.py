"""The files that a report consists of."""

from collections.abc import Callable
from pathlib import Path

import pandas as pd

from tiltlab.data.spreadsheet import csv_text
from tiltlab.errors import InputError, suggest
from tiltlab.figures.blocks import Chart
from tiltlab.figures.layout import Layout
from tiltlab.report import drift
from tiltlab.report.page import page
from tiltlab.report.story import story
from tiltlab.store.folder import CURE
from tiltlab.store.manifest import EXPLAIN
from tiltlab.store.tables import lost
from tiltlab.study.results import Study
from tiltlab.wording import listed

FIGURE_FORMATS = ("svg", "png", "pdf")


def write_report(study: Study) -> Path:
    """Writes the tables and `report.html` into the study's folder, and returns the page."""
    if loss := loss_in(study):
        raise InputError(loss)
    files = {name: csv_text(table) for name, table in csv_tables(study).items()}
    files |= {f"{one.asked.stem}.csv": csv_text(one.rows) for one in study.explanations.values()}
    if study.explanations:
        (study.store.root / EXPLAIN).mkdir(exist_ok=True)
    for name, text in (files | {"report.html": page(study)}).items():  # Nothing is written until all is made.
        study.store.write(name, text)
    return study.store.root / "report.html"


def update_report(study: Study, say: Callable[[str], None]) -> None:
    """At the end of some work, whose own failures are the errors to raise."""
    if loss := loss_in(study):
        say(loss)
    else:
        write_report(study)


def loss_in(study: Study) -> str | None:
    """Why a new report would hold less than the one in the folder."""
    if not (keys := lost(study.store, study.measurements)):
        return None
    return f"The report is left as it is: it has results that are now missing from steps/ ({listed(keys)}). {CURE}"


def csv_tables(study: Study) -> dict[str, pd.DataFrame]:
    """By the name of their file."""
    always = {
        "metrics": study.readings,
        "drift": study.drift,
        "contrasts": study.contrasts,
        "effects": study.effects,
    }
    sometimes = {"search": study.frontier, "forecast": study.forecast}
    others = {name: rows for name, rows in (study.derived | sometimes).items() if len(rows)}
    return {f"{name}.csv": table for name, table in (always | others).items()}


def export_figures(study: Study, folder: str | Path, format: str = "svg") -> list[Path]:
    """Saves every figure of the page, and a `drift-METRIC` figure for each headline metric."""
    if format not in FIGURE_FORMATS:
        raise InputError(f"Figures cannot be saved as {format!r}. {suggest(format, FIGURE_FORMATS)}")
    folder, layout = Path(folder).expanduser(), Layout(study)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Figures cannot be saved in {folder}: {error.strerror}.") from error
    blocks = [block for section in story(study).sections for block in section.blocks]
    blocks += [drift.portrait(layout, headline) for headline in study.headlines if layout.baseline]
    charts = {folder / f"{block.file_name}.{format}": block for block in blocks if isinstance(block, Chart)}
    for file, chart in charts.items():
        file.write_bytes(chart.image(format))
    return list(charts)
