"""The trade-off that a search found between its goal and its budget."""

import pandas as pd
from matplotlib.figure import Figure

from tiltlab.figures import marks
from tiltlab.figures.blocks import Chart, Section, Table
from tiltlab.figures.layout import Layout
from tiltlab.figures.style import FAINT, INK, LOOKS, MUTED
from tiltlab.search.candidates import search_of
from tiltlab.wording import number


def section(layout: Layout, frontier: pd.DataFrame) -> Section | None:
    study = layout.results
    if not (search := search_of(study.manifest)) or (seen := frontier.dropna(subset="load")).empty:
        return None
    # With one limit, the axis is in that metric's own units.
    [(name, scale)] = (
        [
            (f"drift in {metric}, at the far end of its band", limit.max or 1)
            for metric, limit in search.within.items()
        ]
        if [limit.max and limit.min == -limit.max for limit in search.within.values()] == [True]
        else [("the worst band, as a share of its limit", 1)]
    )
    seen = seen.assign(
        x=seen.load * scale, run=list(map(study.run_name, seen.arm, seen.seed, strict=True))
    ).sort_values("x")
    best = seen[seen.frontier]

    def draw(figure: Figure) -> None:
        [axes] = marks.grid(figure, 1)
        axes.axvspan(0, scale, color=LOOKS[2].colour, alpha=0.1, linewidth=0, label="inside the budget")
        axes.axhline(0, color=MUTED, linewidth=0.8)
        axes.step(best.x, best[search.goal], where="post", color=LOOKS[0].colour)
        for rows, colour, label in (
            (seen[~seen.frontier], FAINT, "other checkpoints"),
            (best, LOOKS[0].colour, "frontier"),
        ):
            tips = list(rows.run + ", " + rows.checkpoint)
            axes.scatter(rows.x, rows[search.goal], 30, color=colour, zorder=3, urls=tips, label=label)
        if len(chosen := seen[seen.chosen]):
            axes.scatter(
                chosen.x, chosen[search.goal], 190, facecolors="none", edgecolors=INK, label="chosen"
            )
        axes.set(xlabel=name, ylabel=f"change in {search.goal}", xlim=(0, None))
        figure.legend(loc="outside lower center", ncols=2)

    how = (
        "Each point is a checkpoint with valid readings. Nothing beats one on the frontier in both goal and drift. "
        "Choosing by these values flatters the winner, so it is measured again on unseen items."
    )
    rows = [
        (
            row["run"],
            row["checkpoint"],
            *(number(row[metric], signed=True) for metric in search.metrics),
            _status(row),
        )
        for row in best.to_dict("records")
    ]
    table = Table(
        "The frontier",
        "Changes from the SFT model.",
        ["Run", "Checkpoint", *search.metrics, "Status"],
        rows,
        folded=bool(search.within),
    )
    charts = [Chart("frontier", "Goal against drift", how, draw, 3.6, frontier)] if search.within else []
    return Section("The search", "", [*charts, table])


def _status(row: dict) -> str:
    return "chosen" if row["chosen"] else "inside the budget" if row["inside"] else "over budget"
