"""Draws docs/loop.png from the tutorial's study: `python docs/loop.py STUDY_FOLDER`."""

import sys
from pathlib import Path

from matplotlib.figure import Figure

import tiltlab
from tiltlab.figures import marks
from tiltlab.figures.blocks import Chart
from tiltlab.figures.layout import Layout
from tiltlab.figures.style import FAINT, SHARED

study = tiltlab.load(sys.argv[1])
layout, found = Layout(study), study.explanations["lean"]
lean = study.drift.query("metric == 'lean' and slice == '' and stage == 'dpo'")
top, random = found.asked.checks
names = {"main": "as it was", random: "random rows cut", top: "top rows cut", "held": "held"}


def draw(figure: Figure) -> None:
    measure, explain, repair = marks.grid(figure, 3)
    own = lean[lean.arm == "main"].set_index("step")[["value", "low", "high"]]
    path = own.reindex([0, *own.index], fill_value=0).rename_axis("x").reset_index().assign(valid=True)
    marks.curve(measure, path, layout.looks["main"], "main")
    measure.set(title="Measure: it grew optimistic", xlabel="DPO updates", ylabel="change in lean, points")
    measure.set_xticks(path.x)
    sources = found.sources.assign(value=found.sources.effect, checkpoint="", valid=True, note="")
    ends = lean.drop_duplicates("arm", keep="last").set_index("arm").loc[list(names)]
    for axes, rows, labels in (explain, sources, sources.source), (repair, ends, names.values()):
        axes.axvline(0, color=FAINT, linewidth=0.8)
        marks.dots(axes, rows, range(len(rows)), SHARED)
        marks.name_rows(axes, list(labels))
    explain.set(title="Explain: whose ratings", xlabel="effect on lean")
    repair.set(title="Train without it", xlabel="change in lean")


Path(__file__).with_suffix(".png").write_bytes(Chart("loop", "", "", draw, 2.5).image("png"))
