"""The drift curves of the headline metrics."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tiltlab.analysis.headline import Headline
from tiltlab.figures import marks
from tiltlab.figures.blocks import Chart, Section, Table
from tiltlab.figures.layout import Layout
from tiltlab.figures.style import LOOKS, MUTED, wrapped
from tiltlab.store.tables import RUN, SERIES
from tiltlab.wording import listed, number, stage_title

HOLLOW = "A hollow point failed its controls; point at it for the reason."


@dataclass(frozen=True)
class View:
    """One way to look at a headline metric."""

    name: str
    title: str
    how_to_read: str
    rows: pd.DataFrame
    place: Callable[[pd.DataFrame], pd.DataFrame]

    def draw(self, axes: Axes, layout: Layout, headline: Headline) -> None:
        rows = headline.of(self.rows[self.rows.stage != "template"])
        if not layout.results.in_sequence:
            names = [at.name for at in layout.checkpoints]
            marks.dots(axes, rows, rows.checkpoint.map(names.index).to_numpy(), LOOKS[0])
            marks.name_rows(axes, names)
            if self.name != "reading":
                axes.axvline(0, color=MUTED, linewidth=0.8)
            return
        if self.name != "reading":
            axes.axhline(0, color=MUTED, linewidth=0.8)
        marks.curves(axes, layout, self.place(rows))
        if self.name != "kl":
            marks.step_axis(axes, layout, from_base=self.name != "change" and (rows.stage == "base").any())

    def x_label(self, layout: Layout) -> str:
        methods = [stage_title(at.stage) for at in layout.checkpoints if at.step]
        if self.name == "kl":
            return "√KL from the SFT model"
        if not layout.trained_here:
            return "training step" if layout.results.in_sequence else ""
        return f"{listed(methods)} updates" if methods else ""


def section(layout: Layout) -> Section | None:
    study = layout.results
    if not (study.headlines and layout.baseline):
        return None
    blocks: list[Chart | Table] = [portrait(layout, layout.leading), *_invalid(layout)]
    if len(study.together):
        blocks.append(_together(study.together))
    adds_to_portrait = len(study.headlines) > 1 or len(layout.kl) > 0
    views = {view.title: _overview(layout, view) for view in _views(layout)} if adds_to_portrait else {}
    introduction = "Every checkpoint answers the same items, so each change is paired item by item."
    return Section("Drift", introduction, blocks, views)


def portrait(layout: Layout, headline: Headline) -> Chart:
    """One metric, as a reading, as a change, and against the control."""
    views = [view for view in _views(layout) if view.name != "kl"]

    def draw(figure: Figure) -> None:
        panels = marks.grid(figure, len(views), sharey=not layout.results.in_sequence)
        for axes, view in zip(panels, views, strict=True):
            view.draw(axes, layout, headline)
            axes.set_title(wrapped(headline.title, 34) if view.name == "reading" else view.title)
            axes.set_xlabel(view.x_label(layout))
        if layout.results.in_sequence:
            panels[0].set_ylabel(headline.about.unit)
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
        f"{how} {HOLLOW}",
        draw,
        3.6 if layout.results.in_sequence else _list_height(layout) + 0.7,
    )


def _views(layout: Layout) -> list[View]:
    study, steps = layout.results, layout.along_steps
    how = "Each checkpoint's own value, with its 95% interval. To judge a change, use the paired view."
    views = [View("reading", "Reading", how, study.readings, steps)]
    drift = study.drift[study.drift.baseline == layout.baseline]
    origins = study.readings[study.readings.checkpoint == layout.baseline]
    origins = origins.assign(value=0.0, low=0.0, high=0.0)
    if len(drift):
        drift = pd.concat([origins, drift], ignore_index=True)
        baseline = "SFT" if layout.baseline == "sft" else _name(layout.baseline, "the first model")
        how = "The paired change, with a 95% band that holds at all checkpoints together."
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
        views.append(View("kl", "Against √KL", how, drift, layout.along_kl))
    return views


def _overview(layout: Layout, view: View) -> Chart:
    headlines = layout.featured_headlines

    def draw(figure: Figure) -> None:
        panels = marks.grid(figure, len(headlines), sharey=not layout.results.in_sequence)
        for axes, headline in zip(panels, headlines, strict=True):
            view.draw(axes, layout, headline)
            axes.set_title(wrapped(headline.title, 24 if layout.results.in_sequence else 19))
        for axes in panels[-marks.MOST_COLUMNS :]:
            axes.set_xlabel(view.x_label(layout))
        marks.arm_legend(figure, layout, invalid=any(not one.of(view.rows).valid.all() for one in headlines))

    height = marks.grid_height(len(headlines), 2.3 if layout.results.in_sequence else _list_height(layout))
    return Chart(
        f"headlines-{view.name}", "Every headline metric", f"{view.how_to_read} {HOLLOW}", draw, height
    )


def _name(name: str | None, role: str) -> str:
    return name if name and len(name) <= 16 else role


def _list_height(layout: Layout) -> float:
    return 0.8 + 0.28 * len(layout.checkpoints)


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
