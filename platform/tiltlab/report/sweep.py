"""Arms and swept settings side by side."""

from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from tiltlab.analysis.effects import swept
from tiltlab.figures import marks
from tiltlab.figures.blocks import Chart, Section, Table
from tiltlab.figures.layout import Layout
from tiltlab.figures.style import INK, LOOKS, MUTED, short
from tiltlab.report.verdicts import Verdicts
from tiltlab.store.tables import RUN


def section(layout: Layout) -> Section | None:
    if not any(layout.results.comparisons.values()):
        return None
    blocks: list[Chart | Table] = [*_by_setting(layout), *Verdicts(layout).in_full()]
    introduction = (
        "With several seeds, a band covers both the choice of seeds and of items, at the last step that the seeds "
        "share. A single run is quoted at its last valid checkpoint, or at its peak if that has faded."
    )
    return Section("Every verdict", introduction, blocks)


def _by_setting(layout: Layout) -> Iterator[Chart]:
    headline, manifest = layout.leading, layout.results.manifest
    settings = {
        key: values
        for key, values in swept(manifest).items()
        if all(key in run.settings for run in manifest.runs)
    }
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
            marks.name_rows(axes, levels)
            axes.set(title=short(key), xlabel=f"change in {short(headline.title, 22)}")

    if settings and len(rows) > 2:
        lines = max(len(set(values.values())) for values in settings.values())
        how = f"A dot is a run's change from {layout.baseline} at its last valid checkpoint. Bars are means."
        yield Chart(
            "sweep",
            f"{headline.title} by setting",
            how,
            draw,
            marks.grid_height(len(settings), 0.6 + 0.3 * lines) + 0.3,
            rows,
        )


def _in_order(values: Iterable[str]) -> list[str]:
    """Numbers ascend. Anything else follows, as the study lists it."""
    levels = pd.Series(list(dict.fromkeys(values)))
    return list(levels.sort_values(key=lambda texts: pd.to_numeric(texts, errors="coerce"), kind="stable"))
