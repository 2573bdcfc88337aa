"""The table that ends a command."""

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from tiltlab.findings.overview import overview
from tiltlab.study.results import Study

NOTE_STYLES = {
    "failed": "red",
    "unfinished": "yellow",
    "collapse": "red",
    "choice": "bold",
    "doubt": "",
    "warning": "yellow",
    "caveat": "dim",
    "invalid": "dim",
}


def summary_table(study: Study) -> RenderableType:
    """The findings in a table that fits 80 columns, then the conclusion and what qualifies it."""
    rows = overview(study)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for name in rows.columns:
        table.add_column(
            name, overflow="fold", no_wrap=name.startswith(("Metric", "Reading", "Change", "Verdict"))
        )
    titles = []
    for title, *cells in rows.itertuples(index=False):
        table.add_row(Text("" if title in titles else title, "bold"), *map(Text, cells))
        titles.append(title)
    notes = [Text(" ".join(study.conclusion), "bold")]
    for found in study.findings:
        if found.kind in NOTE_STYLES and found.statement not in study.conclusion:
            notes.append(
                Text(found.text if found.kind == "choice" else found.statement, NOTE_STYLES[found.kind])
            )
    return Group(table, Text(), *notes) if len(rows) else Group(*notes)
