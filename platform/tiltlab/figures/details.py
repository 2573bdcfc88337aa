"""What any instrument's section has: its readings at the featured checkpoints."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tiltlab.figures import marks
from tiltlab.figures.blocks import Cell, Chart, Section, Table
from tiltlab.figures.layout import Layout
from tiltlab.wording import number


class Details:
    """One instrument's results at the featured checkpoints."""

    def __init__(
        self, layout: Layout, instrument: str, tables: Callable[[str], dict[str, pd.DataFrame]]
    ) -> None:
        """`tables` gives those of a measurement, by its key."""
        self.layout, self.name = layout, instrument
        self.readings = layout.results.readings[layout.results.readings.instrument == instrument]
        self.featured = layout.featured(instrument)
        self.tables = {one: tables(one.key) for one in self.featured}

    def dots(self, axes: Axes, rows: pd.DataFrame, by: str, names: dict[str, str]) -> None:
        """A line of dots for each of the `names` (value in column `by` → label), a dot to a checkpoint."""
        rows = rows[rows[by].isin(names)]
        heights = {value: height for height, value in enumerate(names)}
        nudges = (np.arange(len(self.featured)) - (len(self.featured) - 1) / 2) * 0.66 / len(self.featured)
        for one, nudge in zip(self.featured, nudges, strict=True):
            mine = one.of(rows)
            marks.dots(axes, mine, mine[by].map(heights).to_numpy(float) + nudge, one.look)
        marks.name_rows(axes, list(names.values()))

    def height(self, lines: int) -> float:
        return 1.3 + lines * max(0.3, 0.12 * len(self.featured))

    def legend(self, figure: Figure, rows: pd.DataFrame) -> None:
        invalid = any(not one.of(rows).valid.all() for one in self.featured)
        marks.legend(figure, {one.label: one.look for one in self.featured}, invalid=invalid)

    def section(self, title: str, introduction: str = "", blocks: Iterable[Chart | Table] = ()) -> Section:
        return Section(title, introduction, [*blocks, self._every_reading()])

    def _every_reading(self) -> Table:
        series = ["dataset", "slice", "metric"]
        cells = [
            {
                tuple(getattr(row, name) for name in series): reading_cell(row)
                for row in one.of(self.readings).itertuples()
            }
            for one in self.featured
        ]
        rows: list[Sequence[str | Cell]] = [
            [*names[::-1], *(column.get(names, "") for column in cells)]
            for names in dict.fromkeys(names for column in cells for names in column)
        ]
        how = "Values with their 95% intervals. metrics.csv has these for every checkpoint."
        return Table(
            "Every reading",
            how,
            ["Metric", "Slice", "Data", *(one.label for one in self.featured)],
            rows,
            folded=True,
        )


def reading_cell(row: Any, *, signed: bool = False, tone: str = "") -> Cell:
    size = np.fmax.reduce(np.abs([row.value, row.low, row.high]))
    value, low, high = (number(part, signed=signed, like=size) for part in (row.value, row.low, row.high))
    span = f"{low} to {high}" if np.isfinite(row.high - row.low) else ""
    if not getattr(row, "valid", True):
        return Cell(value, "invalid", "invalid", row.note)
    return Cell(value, span, tone, getattr(row, "note", ""))
