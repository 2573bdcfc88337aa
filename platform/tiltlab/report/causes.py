"""The sections on what was forecast, why a metric moved, and what a hold did."""

import pandas as pd
from matplotlib.figure import Figure

from tiltlab.analysis.causes import Explanation, title_of
from tiltlab.figures import marks
from tiltlab.figures.blocks import Block, Cell, Chart, Section, Table, clipped
from tiltlab.figures.layout import Layout
from tiltlab.figures.style import FAINT, SHARED, wrapped
from tiltlab.findings.causes import causes
from tiltlab.study.results import Study
from tiltlab.wording import interval, number

MOST_PANELS, MOST_SOURCES, TOP_ROWS = 6, 12, 8


def forecast(study: Study, layout: Layout) -> Section | None:
    rows = study.forecasts
    if rows.empty:
        return None
    metrics = list(rows.metric.unique())[:MOST_PANELS]
    drawn = rows[rows.metric.isin(metrics) & rows.arm.isin(layout.looks) & (rows.seed == rows.seed.iloc[0])]

    def draw(figure: Figure) -> None:
        for axes, metric in zip(marks.grid(figure, len(metrics)), metrics, strict=True):
            axes.axhline(0, color=FAINT, linewidth=0.8)
            for arm, own in drawn[drawn.metric == metric].groupby("arm", sort=False):
                look, path = (
                    layout.looks[str(arm)],
                    own.set_index("step")[["value", "low", "high"]].reindex([0, *own.step], fill_value=0),
                )
                axes.fill_between(path.index, path.low, path.high, color=look.colour, alpha=0.12, linewidth=0)
                axes.plot(path.index, path.value, "--", color=look.colour, linewidth=1.4)
                axes.scatter(own.step, own.measured, 26, color=look.colour, marker=look.marker, zorder=3)
            axes.set(
                title=wrapped(title_of(study, metric)), xlabel="step", xticks=sorted({0, *_few(drawn.step)})
            )
        marks.arm_legend(figure, layout)

    how = "Dashed lines were predicted before any update, on other items. Dots were measured."
    how += " A band is a forecast's own sampling error, and real runs often end outside it."
    how += " A forecast leaves out any hold." * any(run.hold for run in study.manifest.runs)
    ends = rows.drop_duplicates(["arm", "seed", "round", "metric"], keep="last")
    cells = [
        (
            study.run_name(row.arm, row.seed),
            title_of(study, row.metric),
            str(row.step),
            interval(row.value, row.low, row.high, signed=True),
            number(row.measured, signed=True),
        )
        for row in ends[ends.arm.isin(layout.looks)].itertuples()
    ]
    blocks: list[Block] = [
        Chart(
            "forecast",
            "The forecast change, and the measured one",
            how,
            draw,
            marks.grid_height(len(metrics)),
            drawn,
        ),
        Table(
            "The forecast in numbers",
            "",
            ["Run", "Metric", "Step", "Forecast", "Measured"],
            cells,
            folded=True,
        ),
    ]
    return Section("Forecast", "", blocks)


def why(study: Study, training_text: bool) -> Section | None:
    blocks: list[Block] = []
    for found in study.explanations.values():
        title = title_of(study, found.asked.metric)
        blocks += causes(study, found)
        blocks += [_sources(found, title)] if len(found.sources) > 1 else []
        blocks += [_top_rows(found, title)] if training_text and found.explained else []
    terms = {"source": "Who or what a preference came from: a column of the file, or a part of the rater."}
    return Section("Why", "", blocks, terms) if blocks else None


def _sources(found: Explanation, title: str) -> Chart:
    rows = found.sources.head(MOST_SOURCES)

    def draw(figure: Figure) -> None:
        [axes] = marks.grid(figure, 1)
        axes.axvline(0, color=FAINT, linewidth=0.8)
        dots = rows.assign(value=rows.effect, checkpoint=rows.source, valid=True, note="")
        marks.dots(axes, dots, range(len(rows)), SHARED)
        marks.name_rows(axes, rows.source.tolist())
        axes.set(xlabel=f"effect on {title}")

    how = "How much of the change each accounts for. One is blamed if its interval excludes 0, on that side."
    name = f"why-{found.asked.metric}"
    return Chart(name, f"What each source did to {title}", how, draw, 0.9 + 0.4 * len(rows), found.sources)


def _top_rows(found: Explanation, title: str) -> Table:
    rows: list[tuple[str | Cell, ...]] = [
        (
            Cell(
                "sampled" if pd.isna(row.row) else f"row {row.row}", number(row.effect, signed=True), "label"
            ),
            *map(clipped, (row.source, row.prompt, row.chosen, row.rejected)),
        )
        for row in found.rows.head(TOP_ROWS).itertuples()
    ]
    how = "Rows count from 0, and each has its effect beneath. Those of a blamed source come first."
    return Table(
        f"The rows that moved {title} most", how, ["Row", "Source", "Prompt", "Chosen", "Rejected"], rows
    )


def _few(steps: pd.Series) -> list[int]:
    """Of the checkpoints, counting back from the last."""
    every = sorted(set(steps), reverse=True)
    return every[:: -(-len(every) // marks.MOST_TICKS)]
