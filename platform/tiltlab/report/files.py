"""The files that a report consists of."""

from pathlib import Path

from tiltlab.data.spreadsheet import csv_text
from tiltlab.errors import InputError, suggest
from tiltlab.figures.blocks import Chart
from tiltlab.figures.layout import Layout
from tiltlab.report import drift
from tiltlab.report.page import page, sections
from tiltlab.study.results import Study

FIGURE_FORMATS = ("svg", "png", "pdf")


def write_report(study: Study) -> Path:
    """Writes the tables and `report.html` into the study's folder, and returns the page."""
    study.store.write("metrics.csv", csv_text(study.readings))
    study.store.write("drift.csv", csv_text(study.drift))
    study.store.write("contrasts.csv", csv_text(study.contrasts))
    study.store.write("effects.csv", csv_text(study.effects))
    for name, table in (study.derived | {"search": study.frontier}).items():
        if len(table):
            study.store.write(f"{name}.csv", csv_text(table))
    return study.store.write("report.html", page(study))


def export_figures(study: Study, folder: str | Path, format: str = "svg") -> list[Path]:
    """Saves every figure of the page, and a `drift-METRIC` figure for each headline metric."""
    if format not in FIGURE_FORMATS:
        raise InputError(f"Figures cannot be saved as {format!r}. {suggest(format, FIGURE_FORMATS)}")
    folder, layout = Path(folder).expanduser(), Layout(study)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Figures cannot be saved in {folder}: {error.strerror}.") from error
    blocks = [
        block for section in sections(study, layout) for block in (*section.blocks, *section.views.values())
    ]
    blocks += [drift.portrait(layout, headline) for headline in study.headlines if layout.baseline]
    charts = {folder / f"{block.file_name}.{format}": block for block in blocks if isinstance(block, Chart)}
    for file, chart in charts.items():
        file.write_bytes(chart.image(format))
    return list(charts)
