"""The readout ladder and the predicted shares."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from tiltlab.figures import marks
from tiltlab.figures.blocks import Chart, Section, Table
from tiltlab.figures.details import Details
from tiltlab.figures.style import MUTED

INTRODUCTION = "A model can hold the right answer and lose it on the way out. The ladder shows where."
TERMS = {
    "probe": "A small classifier that reads a model's hidden states.",
    "offset": "What must be added to a label's score to undo the model's bias for or against it.",
}
LADDER = {
    "prompt_probe_accuracy": "Probe at the prompt's end",
    "probe_accuracy": "Probe at the answer slot",
    "logit_accuracy": "Label logits",
    "native_accuracy": "Answer strings (native)",
    "calibrated_accuracy": "Answer strings with offsets",
}


def section(details: Details) -> Section:
    return details.section("Readout", INTRODUCTION, _blocks(details), TERMS)


def _blocks(details: Details) -> Iterator[Chart | Table]:
    readings = details.readings
    ladder = readings[(readings.slice == "") & readings.metric.isin(LADDER)]
    shares = readings[readings.metric == "predicted_share"]
    labels = details.tables[details.featured[0]]["labels"]

    def draw(figure: Figure) -> None:
        left, right = marks.grid(figure, 2)
        details.dots(left, ladder, "metric", LADDER)
        left.axvline(labels.true_share.max(), color=MUTED, linewidth=0.8, linestyle="--")
        left.set(title="The ladder", xlabel="accuracy")
        details.dots(right, shares, "slice", {label: label for label in labels.label})
        heights = labels.index.to_numpy()
        right.vlines(
            labels.true_share, heights - 0.4, heights + 0.4, color=MUTED, linewidth=0.8, linestyle="--"
        )
        right.set(title="Predicted shares", xlabel="share of native answers", xlim=(-0.04, 1.04))
        details.legend(figure, ladder)

    how = (
        "Accuracy that falls down the ladder and returns with offsets was lost in the readout. "
        "Dashed lines mark always giving the commonest label, and each label's true share. "
        "A share near 1 is a collapse."
    )
    yield Chart(
        "readout-ladder",
        "From hidden state to answer",
        how,
        draw,
        details.height(max(len(LADDER), len(labels))),
        details.shown(pd.concat([ladder, shares])),
    )

    cases = ((one.label, tables["cases"].iloc[0]) for one, tables in details.tables.items())
    rows = [(label, f"{case.case.capitalize()}: {case.reason}") for label, case in cases]
    yield Table("The case at each checkpoint", "", ["Checkpoint", "Case"], rows)
