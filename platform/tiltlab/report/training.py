"""The trainers' own curves."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tiltlab.analysis.results import Results
from tiltlab.figures import marks
from tiltlab.figures.blocks import Chart, Section, Table
from tiltlab.figures.layout import Layout
from tiltlab.report.panels import TrainingPanel, training_panels
from tiltlab.store.tables import RUN

MOST_POINTS, MOST_IN_PANEL = 200, 3000
"""Of one curve, and of all in a panel. Beyond that, neighbouring steps are averaged."""


def section(layout: Layout) -> Section | None:
    panels = training_panels(layout.results)
    if not panels:
        return None

    curves = {panel: _thinned(layout.training, panel) for panel in panels}

    def draw(figure: Figure) -> None:
        for axes, (panel, rows) in zip(marks.grid(figure, len(panels)), curves.items(), strict=True):
            marks.curves(
                axes, layout, rows.assign(x=rows.step, low=np.nan, high=np.nan, valid=True), marked=False
            )
            axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
            axes.set(title=panel.title, xlabel="step")
        marks.arm_legend(figure, layout)

    how = " ".join(dict.fromkeys(panel.how_to_read for panel in panels))
    how += marks.SHARING * (len(layout.arms) > 1)
    chart = Chart(
        "training",
        "What the trainers logged",
        how,
        draw,
        marks.grid_height(len(panels)),
        pd.concat(curves.values(), ignore_index=True),
    )
    return Section("Training", "", [chart, *_held_out(layout.results)])


def _thinned(training: pd.DataFrame, panel: TrainingPanel) -> pd.DataFrame:
    rows = training[training.stage == panel.stage].dropna(subset=panel.metric)
    runs = rows.groupby(RUN)
    points = int(np.clip(MOST_IN_PANEL // runs.ngroups, 10, MOST_POINTS))
    window = runs.cumcount() // -(-runs.size().max() // points)
    means = rows.groupby([*RUN, window], sort=False).agg(step=("step", "mean"), value=(panel.metric, "mean"))
    return means.reset_index(RUN).assign(stage=panel.stage, metric=panel.metric)


def _held_out(study: Results) -> list[Table]:
    if "eval_accuracy" not in study.training or any(run.rewards for run in study.manifest.runs):
        return []
    ends = study.training.dropna(subset="eval_accuracy").drop_duplicates(
        [*RUN, "stage", "round"], keep="last"
    )
    rows = [
        (study.run_name(row.arm, row.seed), str(row.round), f"{row.eval_accuracy:.2f}")
        for row in ends.itertuples()
    ]
    how = "The share of held-out pairs ranked as the rater did. Near 0.5, the policy is trained on noise."
    return [
        Table("The reward model's accuracy", how, ["Run", "Round", "Accuracy"], rows, folded=len(rows) > 6)
    ]
