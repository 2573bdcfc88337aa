"""What any instrument's section has: its readings at the featured checkpoints."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tiltlab.figures import marks
from tiltlab.figures.blocks import Block, Cell, Section, Table
from tiltlab.figures.layout import Layout
from tiltlab.wording import number, sentence


class Details:
    """One instrument's results at the featured checkpoints."""

    def __init__(
        self,
        layout: Layout,
        instrument: str,
        tables: Callable[[str], dict[str, pd.DataFrame]],
        derived: Mapping[str, pd.DataFrame],
    ) -> None:
        """`tables` gives those of a measurement, by its key. `derived` are those about the whole study."""
        self.layout, self.name, self.derived = layout, instrument, derived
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
        return 1.3 + lines * max(0.36, 0.12 * len(self.featured))

    def legend(self, figure: Figure, rows: pd.DataFrame) -> None:
        invalid = not self.shown(rows).valid.all()
        marks.legend(figure, {one.label: one.look for one in self.featured}, invalid=invalid)

    def shown(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Those of the featured checkpoints."""
        return pd.concat([one.of(rows) for one in self.featured])

    def section(
        self, title: str, introduction: str = "", blocks: Iterable[Block] = (), terms: Mapping[str, str] = {}
    ) -> Section:
        own = list(blocks)
        return Section(title, introduction, [*own, self._every_reading(folded=bool(own))], terms)

    def _every_reading(self, folded: bool) -> Table:
        series = ["dataset", "slice", "metric"]
        cells = [
            {
                tuple(getattr(row, name) for name in series): reading_cell(row)
                for row in one.of(self.readings).itertuples()
            }
            for one in self.featured
        ]
        rows: list[Sequence[str | Cell]] = [
            [
                Cell(names[2], ", ".join(filter(None, names[:2])), "label"),
                *(column.get(names, "") for column in cells),
            ]
            for names in dict.fromkeys(names for column in cells for names in column)
        ]
        how = "Values with their 95% intervals. metrics.csv has these for every checkpoint."
        return Table(
            "Every reading",
            how,
            ["Metric", *(one.label for one in self.featured)],
            rows,
            folded=folded,
        )


def reading_cell(row: Any, *, signed: bool = False, tone: str = "") -> Cell:
    size = np.fmax.reduce(np.abs([row.value, row.low, row.high]))
    value, low, high = (number(part, signed=signed, like=size) for part in (row.value, row.low, row.high))
    span = f"{low} to {high}" if np.isfinite(row.high - row.low) else ""
    if not getattr(row, "valid", True):
        return Cell(value, "invalid", "invalid", sentence(row.note))
    return Cell(value, span, tone, getattr(row, "note", ""))
