"""The trainers' own curves."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tiltlab.analysis.results import Results
from tiltlab.figures import marks
from tiltlab.figures.blocks import Chart, Section, Table
from tiltlab.figures.layout import Layout
from tiltlab.report.panels import training_panels
from tiltlab.store.tables import RUN

MOST_POINTS = 200


def section(layout: Layout) -> Section | None:
    panels = training_panels(layout.results)
    if not panels:
        return None

    def draw(figure: Figure) -> None:
        for axes, panel in zip(marks.grid(figure, len(panels)), panels, strict=True):
            rows = layout.training[layout.training.stage == panel.stage].dropna(subset=panel.metric)
            window = rows.groupby(RUN).cumcount() // -(-rows.groupby(RUN).size().max() // MOST_POINTS)
            rows = rows.groupby([*RUN, window], sort=False).agg(
                x=("step", "mean"), value=(panel.metric, "mean")
            )
            marks.curves(
                axes, layout, rows.reset_index(RUN).assign(low=np.nan, high=np.nan, valid=True), marked=False
            )
            axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
            axes.set(title=panel.title, xlabel="step")
        marks.arm_legend(figure, layout)

    how = " ".join(dict.fromkeys(panel.how_to_read for panel in panels))
    chart = Chart("training", "What the trainers logged", how, draw, marks.grid_height(len(panels)))
    return Section("Training", "", [chart, *_held_out(layout.results)])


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
