"""Arms and swept settings side by side."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from tiltlab.analysis.bands import ALPHA
from tiltlab.analysis.effects import swept
from tiltlab.figures import marks
from tiltlab.figures.blocks import Cell, Chart, Section, Table
from tiltlab.figures.details import reading_cell
from tiltlab.figures.layout import Layout
from tiltlab.figures.style import INK, LOOKS, MUTED, short
from tiltlab.store.tables import RUN


def section(layout: Layout) -> Section | None:
    if len(layout.arms) < 2 or not any(layout.results.comparisons.values()):
        return None
    blocks: list[Chart | Table] = [
        *_by_setting(layout),
        *_settings(layout),
        *_arms(layout, "drift"),
        *_arms(layout, "arm"),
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


def _settings(layout: Layout) -> Iterator[Table]:
    effects = layout.results.effects[layout.results.effects.kind == "setting"]
    columns = [
        {(row.of, row.against): _cell(row, row.p < ALPHA) for row in headline.of(effects).itertuples()}
        for headline in layout.results.headlines
    ]
    if len(effects):
        yield Table(
            "The effect of each setting",
            "The mean difference between runs that differ in this setting alone. A marked cell stands "
            "out from the noise between seeds, after correcting for all such tests.",
            ["Setting", *(headline.title for headline in layout.results.headlines)],
            [
                [
                    Cell(pair[0], re.sub(r"^[^=≤]*=?", "against ", pair[1])),
                    *(column.get(pair, "") for column in columns),
                ]
                for pair in dict.fromkeys(zip(effects.of, effects.against, strict=True))
            ],
        )


def _arms(layout: Layout, kind: str) -> Iterator[Table]:
    against = layout.baseline if kind == "drift" else layout.arms[0]
    columns = [
        {one.subject: one for one in comparisons if (one.kind, one.against) == (kind, against)}
        for comparisons in layout.results.comparisons.values()
    ]
    arms = [arm for arm in layout.arms if kind == "drift" or arm != against]
    marked = "moved in at least one run" if kind == "drift" else "is a finding"
    missing = Cell("–", tone="invalid", tip="No valid reading")
    if any(arm in column for column in columns for arm in arms):
        yield Table(
            f"Each arm's change from {against}"
            if kind == "drift"
            else f"Each arm's difference from {against}",
            "At the last valid checkpoint, or at its peak if it has faded. "
            f"A marked cell {marked}, after correcting for every comparison made.",
            ["Arm", *(headline.title for headline in layout.results.headlines)],
            [
                [
                    arm,
                    *(
                        _cell(column[arm], column[arm].moved) if arm in column else missing
                        for column in columns
                    ),
                ]
                for arm in arms
            ],
            folded=len(arms) > 12 and kind == "arm",
        )


def _cell(change: Any, moved: bool) -> Cell:
    return reading_cell(change, signed=True, tone=("up" if change.value > 0 else "down") if moved else "")
