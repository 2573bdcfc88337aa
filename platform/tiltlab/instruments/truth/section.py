"""The truth probes: by layer, by checkpoint, and the plane that they span."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tiltlab.figures import marks
from tiltlab.figures.blocks import Cell, Chart, Section, Table
from tiltlab.figures.details import Details
from tiltlab.figures.style import LOOKS, MUTED
from tiltlab.wording import number

INTRODUCTION = "Probes read from the hidden states whether a statement is true, false or neither."
TERMS = {
    "probe": "A small classifier that reads a model's hidden states.",
    "MCC": "Matthews' correlation of a probe's answers with the truth: 0 at chance, and 1 when perfect.",
    "cosine": "How far two directions agree: 1 if they are the same, and −1 if opposite.",
    "effective rank": "How many dimensions the true and false directions span, from 1 to 2.",
}
BY_LAYER = {
    "mcc": "MCC",
    "true_false_mcc": "True-against-false MCC",
    "cosine": "Cosine",
    "effective_rank": "Effective rank",
}
LABELS = dict(zip(("true", "false", "neither"), LOOKS, strict=False))
MOST_STATEMENTS = 300


def section(details: Details) -> Section:
    return details.section("Truth", INTRODUCTION, _blocks(details), TERMS)


def _blocks(details: Details) -> Iterator[Chart | Table]:
    datasets = details.readings.dataset.unique()
    for dataset in datasets:
        readings = details.readings[details.readings.dataset == dataset]
        suffix = f" ({dataset})" if len(datasets) > 1 else ""
        yield from _layers(details, readings, suffix)
        yield from _plane(details, dataset, suffix)
        yield from _methods(details, readings, suffix)
    yield _geometry(details)


def _layers(details: Details, readings: pd.DataFrame, suffix: str) -> Iterator[Chart]:
    rows = readings.assign(
        x=readings.slice.str.extract(r"^layer (-?\d+)$", expand=False).astype(float)
    ).dropna(subset="x")

    def draw(figure: Figure) -> None:
        for axes, (metric, title) in zip(marks.grid(figure, len(BY_LAYER)), BY_LAYER.items(), strict=True):
            for one in details.featured:
                marks.curve(axes, one.of(rows[rows.metric == metric]).sort_values("x"), one.look, one.label)
                marks.points(axes, one.of(rows[rows.metric == metric]), one.look, one.label)
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
            axes.set(title=title, xlabel="layer")
            axes.grid(axis="y")
        details.legend(figure, rows)

    if rows.x.nunique() > 1:
        how = (
            "Made-up names are easy to spot, so trust "
            "true-against-false. One axis of truth would give a cosine of −1 and a rank of 1."
        )
        yield Chart(
            f"truth-layers{suffix}",
            f"By layer{suffix}",
            how,
            draw,
            marks.grid_height(len(BY_LAYER)),
            details.shown(rows[rows.metric.isin(BY_LAYER)]),
        )


def _plane(details: Details, dataset: str, suffix: str) -> Iterator[Chart]:
    items = {one: tables["items"] for one, tables in details.tables.items()}
    tests = {one: rows[(rows.dataset == dataset) & (rows.split == "test")] for one, rows in items.items()}
    tests = {one: rows.sample(min(len(rows), MOST_STATEMENTS), random_state=0) for one, rows in tests.items()}
    readings = details.readings
    headline = readings[
        (readings.dataset == dataset) & (readings.slice == "") & (readings.metric == "true_false_mcc")
    ]

    def draw(figure: Figure) -> None:
        panels = marks.grid(figure, len(tests), sharex=True, sharey=True)
        for axes, (one, rows) in zip(panels, tests.items(), strict=True):
            valid = one.of(headline).valid.all()
            logs = np.log(rows[["p_true", "p_false", "p_neither"]].clip(lower=1e-12))
            x, y = logs.p_true - logs.p_neither, logs.p_false - logs.p_neither
            for label, look in LABELS.items():
                mine = rows.label == label
                marks.cloud(axes, x[mine], y[mine], look, rows.statement[mine], valid=valid)
            axes.set(
                title=one.title(valid),
                xlabel="log odds, true to neither",
                ylabel="log odds, false to neither",
            )
        for axes in panels:
            reach = np.abs([axes.get_xlim(), axes.get_ylim()]).max()
            borders = [[-reach, 0, 0, 0, reach], [0, 0, -reach, 0, reach]]
            axes.plot(*borders, color=MUTED, linewidth=0.8, scalex=False, scaley=False)
        marks.legend(figure, LABELS)

    if all("p_neither" in rows and rows.p_neither.notna().any() for rows in tests.values()):
        how = (
            "A dot is a held-out statement, coloured by its real label. The lines are the probe's borders: "
            "it says true at the lower right, false at the upper left and neither at the lower left."
        )
        title = f"The true, false and neither plane{suffix}"
        columns = ["statement", "label", "p_true", "p_false", "p_neither"]
        data = pd.concat({one.label: rows[columns] for one, rows in tests.items()}, names=["checkpoint"])
        height = marks.grid_height(len(tests), 2.9)
        yield Chart(f"truth-plane{suffix}", title, how, draw, height, data.reset_index(level=0))


def _methods(details: Details, readings: pd.DataFrame, suffix: str) -> Iterator[Chart]:
    rows = readings[~readings.slice.str.startswith("layer ") & (readings.metric == "mcc")]
    names = {name: name or "sAwMIL" for name in rows.slice}
    titles = {"mcc": "MCC", "true_false_mcc": "True-against-false MCC", "selectivity": "Keeps neither apart"}

    def draw(figure: Figure) -> None:
        for axes, (metric, title) in zip(
            marks.grid(figure, len(titles), sharey=True), titles.items(), strict=True
        ):
            details.dots(axes, readings[readings.metric == metric], "slice", names)
            axes.set_title(title)
        details.legend(figure, rows)

    if len(names) > 1:
        how = (
            "Each probe on the same held-out statements. “From” names the domain that a probe was fitted on."
        )
        data = details.shown(readings[readings.metric.isin(titles) & readings.slice.isin(names)])
        yield Chart(
            f"truth-methods{suffix}",
            f"Against other probes{suffix}",
            how,
            draw,
            details.height(len(names)),
            data,
        )


def _geometry(details: Details) -> Table:
    def beside_controls(row: pd.Series, metric: str) -> Cell:
        value, null, noise = (number(row[metric + part], like=1) for part in ("", "_null", "_noise"))
        return Cell(value, f"shuffled {null}, noise {noise}", "" if row.valid else "invalid")

    rows = []
    for one, tables in details.tables.items():
        for _, row in tables["geometry"][tables["geometry"].chosen].iterrows():
            mine = one.of(details.readings)
            turned = mine[
                (mine.dataset == row.dataset) & (mine.slice == "") & (mine.metric == "rotation_true")
            ]
            floor = f"split halves {row.split_half_angle_true:.0f}°"
            rotation = Cell("".join(f"{angle:.0f}°" for angle in turned.value) or "–", floor)
            rows.append(
                (
                    one.label,
                    row.dataset,
                    str(row.layer),
                    beside_controls(row, "cosine"),
                    beside_controls(row, "effective_rank"),
                    rotation,
                )
            )
    return Table(
        "Geometry beside its controls",
        "A cosine or rank means something only where it differs from that of shuffled labels by more than "
        "the noise. The turn is that of the is-true direction since the checkpoint's own baseline.",
        ["Checkpoint", "Data", "Layer", "Cosine", "Effective rank", "Turn"],
        rows,
    )
