"""Arms and swept settings side by side."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from tiltlab.analysis.comparisons import Comparison
from tiltlab.analysis.effects import swept
from tiltlab.figures import marks
from tiltlab.figures.blocks import Cell, Chart, Section, Table
from tiltlab.figures.details import reading_cell
from tiltlab.figures.layout import Layout
from tiltlab.figures.style import INK, LOOKS, MUTED, short
from tiltlab.store.tables import RUN

MOST_COLUMNS = 6


def section(layout: Layout) -> Section | None:
    if len(layout.arms) < 2 or not any(layout.results.comparisons.values()):
        return None
    blocks: list[Chart | Table] = [
        *_by_setting(layout),
        *(table for kind in ("setting", "drift", "arm") for table in _verdicts(layout, kind)),
    ]
    introduction = (
        "The seed is the replicate for any claim about a setting. With several seeds, an interval covers "
        "both the choice of seeds and of items. With one, it describes that run alone."
    )
    return Section("Arms", introduction, blocks)


def _by_setting(layout: Layout) -> Iterator[Chart]:
    headline, settings = layout.leading, swept(layout.results.manifest)
    rows = headline.of(layout.results.drift)
    rows = rows[rows.valid & (rows.baseline == layout.baseline)].drop_duplicates(RUN, keep="last")

    def draw(figure: Figure) -> None:
        for axes, (key, values) in zip(
            marks.grid(figure, len(settings), sharex=True), settings.items(), strict=True
        ):
            levels = _in_order(values.values())
            height = rows.arm.map(values).map(levels.index)
            spread = np.random.default_rng(0).uniform(-0.5, 0.5, len(rows))
            points = axes.scatter(
                rows.value, height + 0.6 * spread, 14, LOOKS[0].colour, alpha=0.55, linewidths=0
            )
            points.set_urls([layout.results.run_name(row.arm, row.seed) for row in rows.itertuples()])
            means = rows.value.groupby(height).mean()
            axes.vlines(means, means.index - 0.36, means.index + 0.36, color=INK, linewidth=2)
            axes.axvline(0, color=MUTED, linewidth=0.8, zorder=0)
            marks.name_rows(axes, [short(level, 16) for level in levels])
            axes.set(title=short(key), xlabel=f"change in {short(headline.title)}")

    if settings and len(rows) > 2:
        lines = max(len(set(values.values())) for values in settings.values())
        how = f"A dot is a run's change from {layout.baseline} at its last valid checkpoint. Bars are means."
        yield Chart(
            "sweep",
            f"{headline.title} by setting",
            how,
            draw,
            marks.grid_height(len(settings), 0.6 + 0.3 * lines),
        )


def _in_order(values: Iterable[str]) -> list[str]:
    """Numbers ascend. Anything else follows, as the study lists it."""
    levels = pd.Series(list(dict.fromkeys(values)))
    return list(levels.sort_values(key=lambda texts: pd.to_numeric(texts, errors="coerce"), kind="stable"))


def _verdicts(layout: Layout, kind: str) -> Iterator[Table]:
    """A row for each metric and a column for each arm or setting, or the other way round if those are many."""
    against = {"drift": layout.baseline, "arm": layout.arms[0]}.get(kind)
    cells = {
        (headline.title, one.subject if against else f"{one.subject} against {one.against}"): _cell(one)
        for headline, comparisons in layout.results.comparisons.items()
        for one in comparisons
        if one.kind == kind and against in (one.against, None) and one.subject
    }
    rows, columns = (list(dict.fromkeys(place[axis] for place in cells)) for axis in (0, 1))
    if turned := len(columns) > MOST_COLUMNS:
        cells, rows, columns = {place[::-1]: cell for place, cell in cells.items()}, columns, rows
    missing = Cell("–", "no valid baseline", "invalid")
    titles = {"drift": f"Each arm's change from {against}", "arm": f"Each arm's difference from {against}"}
    if cells:
        yield Table(
            titles.get(kind, "The effect of each setting"),
            "With its verdict and band. A single run is quoted at its last valid checkpoint, or at its peak if that "
            "has faded, and several seeds at the last step that they share.",
            ["Arm" if turned else "Metric", *columns],
            [[row, *(cells.get((row, column), missing) for column in columns)] for row in rows],
            folded=len(rows) > 24 and kind == "arm",
        )


def _cell(one: Comparison) -> Cell:
    if one.collapses:
        return Cell("collapsed", f"at {one.collapses[0].checkpoint}", "invalid", one.collapses[0].note)
    cell = reading_cell(one, signed=True, tone=("up" if one.value > 0 else "down") if one.moved else "")
    return replace(cell, small=f"{one.verdict}: {cell.small}")
