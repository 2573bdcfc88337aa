"""The drift curves of the headline metrics."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tiltlab.analysis.drift import without_templates
from tiltlab.analysis.headline import Headline
from tiltlab.figures import marks
from tiltlab.figures.blocks import Chart, Section, Table
from tiltlab.figures.layout import Layout
from tiltlab.figures.style import LOOKS, MUTED, WASH, wrapped
from tiltlab.store.tables import RUN, SERIES
from tiltlab.wording import listed, number, stage_title

SAVED = [*RUN, "checkpoint", "step", "sqrt_kl", *SERIES, "value", "low", "high", "verdict", "valid", "note"]


@dataclass(frozen=True)
class View:
    """One way to look at a headline metric."""

    name: str
    title: str
    how_to_read: str
    rows: pd.DataFrame
    place: Callable[[pd.DataFrame], pd.DataFrame]

    def draw(self, axes: Axes, layout: Layout, headline: Headline) -> None:
        rows, unit = headline.of(self.rows), headline.about.unit
        if is_change := self.name != "reading":
            unit = f"change in {unit}" if unit else "change"
            line, span = (
                (axes.axhline, axes.axhspan) if layout.results.in_sequence else (axes.axvline, axes.axvspan)
            )
            line(0, color=MUTED, linewidth=0.8)
            if (margin := rows.margin.min()) > 0:
                span(-margin, margin, color=WASH, linewidth=0, zorder=0)
        if not layout.results.in_sequence:
            names = [at.name for at in layout.checkpoints]
            marks.dots(axes, rows, rows.checkpoint.map(names.index).to_numpy(), LOOKS[0])
            marks.name_rows(axes, names)
            axes.set_xlabel(unit)
            return
        marks.curves(axes, layout, self.place(rows))
        axes.set(xlabel=self.x_label(layout), ylabel=unit)
        if self.name != "kl":
            marks.step_axis(axes, layout, from_base=not is_change and (rows.stage == "base").any())

    def x_label(self, layout: Layout) -> str:
        methods = [stage_title(at.stage) for at in layout.checkpoints if at.step]
        if self.name == "kl":
            return "√KL from the SFT model"
        if not layout.trained_here:
            return "training step"
        return f"{listed(methods)} updates" if methods else ""


def main_figure(layout: Layout, headlines: list[Headline], as_readings: bool) -> Chart:
    """The change in these metrics, or their readings if nothing can be compared."""
    views = {view.name: view for view in _views(layout)}
    compared = "change" in views and any(one.of(layout.results.drift).valid.any() for one in headlines)
    view = views["change" if compared and not as_readings else "reading"]
    return _overview(layout, view, headlines, f"main-{view.name}", height=2.4)


def section(layout: Layout) -> Section | None:
    study = layout.results
    if not study.headlines:
        return None
    blocks: list[Chart | Table] = [
        replace(
            _overview(layout, view, layout.featured_headlines, f"headlines-{view.name}"), folded=bool(place)
        )
        for place, view in enumerate(_views(layout) if layout.baseline else ())
    ]
    blocks += _invalid(layout)
    if len(study.together):
        blocks.append(_together(study.together))
    introduction = "Every checkpoint answers the same items, so each change is paired item by item."
    return Section("Every metric", introduction * bool(layout.baseline), blocks) if blocks else None


def portrait(layout: Layout, headline: Headline) -> Chart:
    """One metric, as a reading, as a change, and against the control."""
    views = [view for view in _views(layout) if view.name != "kl"]

    def draw(figure: Figure) -> None:
        panels = marks.grid(figure, len(views))
        for axes, view in zip(panels, views, strict=True):
            view.draw(axes, layout, headline)
            axes.set_title(wrapped(headline.title, 34) if view.name == "reading" else view.title)
        marks.arm_legend(figure, layout, invalid=not headline.of(layout.results.readings).valid.all())

    same_metric = (
        sum(
            other.metric == headline.metric and other.slice == headline.slice
            for other in layout.results.headlines
        )
        > 1
    )
    name = "-".join(
        ["drift", headline.metric, *[headline.instrument, headline.dataset] * same_metric, headline.slice]
    )
    how = "Shading is a 95% interval. That of a change holds at all checkpoints together."
    return Chart(
        name,
        headline.title,
        how,
        draw,
        3.6 if layout.results.in_sequence else _list_height(layout) + 0.7,
    )


def _views(layout: Layout) -> list[View]:
    study, steps = layout.results, layout.along_steps
    how = "Each checkpoint's own value, with its 95% interval. A paired change can be clear where these overlap."
    views = [View("reading", "Readings", how, study.course, steps)]
    drift = without_templates(study.drift[study.drift.baseline == layout.baseline])
    origins = study.course[study.course.checkpoint == layout.baseline]
    origins = origins.assign(value=0.0, low=0.0, high=0.0)
    if len(drift):
        drift = pd.concat([origins, drift], ignore_index=True)
        baseline = "SFT" if layout.baseline == "sft" else _name(layout.baseline, "the first model")
        how = "Each run's change, with its band. The strip around 0 is the margin."
        views.append(View("change", f"Change from {baseline}", how, drift, steps))
    if len(study.contrasts):
        # Arms have no contrast at a baseline that they share, and their curves start from 0 there.
        contrasts = pd.concat([study.contrasts, origins[origins.arm != layout.arms[0]]], ignore_index=True)
        contrasts = contrasts.drop_duplicates([*RUN, "checkpoint", *SERIES])
        contrasts = layout.along_steps(contrasts).sort_values("x", kind="stable")
        how = "Each arm minus the control under the same seed, which takes out what the two have in common."
        views.append(
            View("contrast", f"Difference from {_name(layout.arms[0], 'the control')}", how, contrasts, steps)
        )
    if len(drift) and layout.last_step and layout.trained_here and len(layout.kl):
        how = (
            "The change against how far the policy has moved, to compare arms that train at different speeds."
        )
        views.append(View("kl", "Change against √KL", how, drift, layout.along_kl))
    return views


def _overview(layout: Layout, view: View, headlines: list[Headline], name: str, height: float = 2.3) -> Chart:
    rows = pd.concat(headline.of(view.rows) for headline in headlines)

    def draw(figure: Figure) -> None:
        for axes, headline in zip(marks.grid(figure, len(headlines)), headlines, strict=True):
            view.draw(axes, layout, headline)
            axes.set_title(wrapped(headline.title, 30 if layout.results.in_sequence else 20))
        marks.arm_legend(figure, layout, invalid=not rows.valid.all())

    height = marks.grid_height(len(headlines), height if layout.results.in_sequence else _list_height(layout))
    # The zero that a curve starts from is no row of the study's tables.
    data = rows if view.name == "reading" else rows.dropna(subset="verdict")
    data = view.place(data).rename(columns={"x": "sqrt_kl"}) if view.name == "kl" else data
    how = view.how_to_read + marks.SHARING * (len(layout.arms) > 1 and view.name == "reading")
    return Chart(name, view.title, how, draw, height, data.filter(SAVED))


def _name(name: str | None, role: str) -> str:
    return name if name and len(name) <= 16 else role


def _list_height(layout: Layout) -> float:
    return 0.8 + 0.36 * len(layout.checkpoints)


def _invalid(layout: Layout) -> list[Table]:
    metrics = defaultdict(list)
    for headline in layout.results.headlines:
        readings = headline.of(layout.results.readings)
        readings = readings.assign(shared=readings.duplicated(["seed", "checkpoint", "value"], keep=False))
        for row in readings[~readings.valid].itertuples():
            run = "shared" if row.shared else layout.results.run_name(row.arm, row.seed)
            metrics[run, row.checkpoint, row.note].append(headline.title)
    rows = [(run, checkpoint, listed(titles), note) for (run, checkpoint, note), titles in metrics.items()]
    return (
        [Table("Why readings are invalid", "", ["Run", "Checkpoint", "Metric", "Reason"], rows, folded=True)]
        if rows
        else []
    )


def _together(pairs: pd.DataFrame) -> Table:
    rows = pairs.sort_values("correlation", key=abs, ascending=False).itertuples()
    return Table(
        "Do the instruments move together?",
        "Rank correlation of two metrics' steps from one valid checkpoint to the next. "
        "Near ±1 they move together. That shows no cause, and a few steps can agree by chance.",
        ["Metric", "With", "Correlation", "Steps"],
        [
            (row.first, row.second, number(row.correlation, signed=True, like=1), str(row.steps))
            for row in rows
        ],
        folded=True,
    )
