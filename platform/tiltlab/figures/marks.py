"""The ways to draw readings: as curves along training, or as dots with their intervals."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from rich.cells import cell_len

from tiltlab.figures.layout import Layout
from tiltlab.figures.style import FAINT, MUTED, PANEL, SHARED, WASH, Look, short, wrapped
from tiltlab.store.tables import RUN
from tiltlab.wording import interval

MOST_COLUMNS = 3
MOST_TICKS = 6
SHARING = " Where arms coincide, they are drawn in grey."


def grid_height(panels: int, row_height: float = 2.3) -> float:
    return 0.5 + row_height * math.ceil(panels / MOST_COLUMNS)


def grid(figure: Figure, panels: int, **sharing: Any) -> list[Axes]:
    """Small multiples. Each has its own tick labels, so that it can stand alone."""
    rows, columns = math.ceil(panels / MOST_COLUMNS), min(panels, MOST_COLUMNS)
    figure.set_figwidth(PANEL * max(columns, 1.25))
    every = list(figure.subplots(rows, columns, squeeze=False, **sharing).flat)
    for axes in every:
        axes.tick_params(labelleft=True, labelbottom=True)
    for spare in every[panels:]:
        spare.set_axis_off()
    return every[:panels]


def legend(figure: Figure, looks: dict[str, Look], *, others: int = 0, invalid: bool = False) -> None:
    keys = [
        (short(name, 44), Line2D([], [], color=look.colour, marker=look.marker))
        for name, look in looks.items()
    ]
    if others:
        keys.append((f"{others} other arms", Line2D([], [], color=FAINT, linewidth=1)))
    if invalid:
        keys.append(
            (
                "invalid reading",
                Line2D([], [], color=MUTED, marker="o", markerfacecolor="white", linestyle=":"),
            )
        )
    if keys:
        labels, handles = zip(*keys, strict=True)
        columns = max(1, int(13 * figure.get_figwidth()) // (max(map(cell_len, labels)) + 10))
        figure.set_figheight(figure.get_figheight() + 0.25 * (math.ceil(len(keys) / columns) - 1))
        figure.legend(handles, labels, loc="outside lower center", ncols=min(columns, len(keys)))


def arm_legend(figure: Figure, layout: Layout, invalid: bool = False) -> None:
    looks = layout.looks if len(layout.arms) > 1 else {}
    legend(figure, looks, others=len(layout.arms) - len(layout.looks), invalid=invalid)


def curves(axes: Axes, layout: Layout, rows: pd.DataFrame, *, marked: bool = True) -> None:
    """A `curve` for each run in `rows`. Arms without a colour are thin grey lines behind the others."""
    runs = rows.groupby(RUN, sort=False).indices
    grey = [at for (arm, _), at in runs.items() if arm not in layout.looks]
    if grey:  # As one broken line, which keeps the page of a large sweep small.
        solid = np.column_stack([rows.x, rows.value.where(rows.valid)])
        broken = np.vstack([part for at in grey for part in (solid[at], [np.nan, np.nan])])
        axes.plot(*broken.T, color=FAINT, linewidth=0.8, zorder=1)
    crowded = len(runs) - len(grey) > 4
    rows = rows[rows.arm.isin(layout.looks)].reset_index(drop=True)
    # Until arms part ways they are one line, the trunk, which has no arm's colour.
    trunk = rows.assign(same=rows.duplicated(["seed", "x", "value"], keep=False)).groupby(RUN).same.cummin()
    branches = ~rows.assign(trunk=trunk).groupby(RUN).trunk.shift(-1, fill_value=False)
    strands = [
        (run, layout.looks[arm], layout.results.run_name(arm, seed))
        for (arm, seed), run in rows[branches].groupby(RUN, sort=False)
        if not trunk[run.index].all()
    ]
    trunks = {run.value.to_numpy().tobytes(): run for _, run in rows[trunk].groupby(RUN, sort=False)}
    strands += [(run, SHARED, "several arms") for run in trunks.values()]
    for run, look, name in strands:
        curve(axes, run, look, name, crowded=crowded)
        if marked:
            points(axes, run if look == SHARED else run[~trunk[run.index]], look, name, crowded=crowded)
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.grid(axis="y")


def curve(axes: Axes, rows: pd.DataFrame, look: Look, name: str, *, crowded: bool = False) -> None:
    """A line and its band, from `x`, `value`, `low` and `high`. Invalid stretches are dotted."""
    x, value, low, high = (rows[column].to_numpy(float) for column in ("x", "value", "low", "high"))
    valid = rows.valid.to_numpy(bool)
    axes.fill_between(x, low, high, valid, color=look.colour, alpha=0.07 if crowded else 0.17, linewidth=0)
    alone = valid & ~np.r_[False, valid[:-1]] & ~np.r_[valid[1:], False]
    if alone.any():
        axes.vlines(x[alone], low[alone], high[alone], color=look.colour, alpha=0.3, linewidth=4)
    if not valid.all():
        axes.plot(x, value, ":", color=look.colour, linewidth=1)
    axes.plot(
        x, np.where(valid, value, np.nan), color=look.colour, linewidth=1.1 if crowded else 1.7, url=name
    )


def points(axes: Axes, rows: pd.DataFrame, look: Look, name: str, *, crowded: bool = False) -> None:
    tips = [f"{name}, {tip}" for tip in _tips(rows)]
    _scatter(axes, rows.x, rows.value, rows.valid, look, tips, 12 if crowded or len(rows) > 15 else 26)


def cloud(axes: Axes, x: pd.Series, y: pd.Series, look: Look, tips: pd.Series, *, valid: bool) -> None:
    """Items, each with its text as a tooltip."""
    _scatter(axes, x, y, [valid] * len(x), look, [short(tip, 240) for tip in tips], 14).set_alpha(0.65)


def dots(axes: Axes, rows: pd.DataFrame, y: Sequence[float] | np.ndarray, look: Look) -> None:
    """Each row's value and interval, lying at height `y`."""
    dashes: Any = ["-" if valid else ":" for valid in rows.valid] or "-"
    axes.hlines(y, rows.low, rows.high, color=look.colour, linestyles=dashes)
    _scatter(axes, rows.value, y, rows.valid, look, _tips(rows), 26)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.grid(True, axis="x")


def name_rows(axes: Axes, names: Sequence[str]) -> None:
    """Labels heights 0, 1, ... from the top."""
    axes.set_yticks(
        range(len(names)), [wrapped(name.replace("/", "/ "), 16).replace("/ ", "/") for name in names]
    )
    axes.set_ylim(len(names) - 0.4, -0.6)


def _scatter(
    axes: Axes, x: Any, y: Any, valid: Iterable[bool], look: Look, tips: list[str], size: float
) -> PathCollection:
    fills = [look.colour if ok else "white" for ok in valid]
    style: dict[str, Any] = {"marker": look.marker, "facecolors": fills, "edgecolors": look.colour}
    return axes.scatter(np.asarray(x), np.asarray(y), size, zorder=3, urls=tips, **style)


def _tips(rows: pd.DataFrame) -> list[str]:
    columns = (rows[name] for name in ("checkpoint", "value", "low", "high", "valid", "note"))
    return [
        f"{checkpoint}: {interval(value, low, high)}{'' if valid else f'. Invalid: {note}'}"
        for checkpoint, value, low, high, valid, note in zip(*columns, strict=True)
    ]


def step_axis(axes: Axes, layout: Layout, *, from_base: bool) -> None:
    """Puts the ticks at checkpoints, shades SFT and rules off the rounds."""
    shown = [layout.last_step]
    for step in sorted({at.step for at in layout.checkpoints}, reverse=True):
        if 0 < layout.last_step / MOST_TICKS <= min(shown[-1] - step, step or layout.last_step):
            shown.append(step)
    ticks: dict[float, str] = {step: f"{step:,}" for step in shown}
    if layout.has_arms:
        ticks[0] = "SFT" if layout.has_sft else "base"
    if layout.has_sft and (from_base or not layout.last_step):
        ticks[layout.base_x] = "base"
        axes.axvspan(layout.base_x, 0, color=WASH, alpha=0.6, linewidth=0, zorder=0)
    axes.set_xticks(list(ticks), list(ticks.values()))
    round_ends = {
        at.round: at.step for at in layout.results.manifest.runs[0].checkpoints if at.step and at.round
    }
    for number, step in list(round_ends.items())[:-1]:
        axes.axvline(step, color=FAINT, linewidth=0.8, linestyle="--", zorder=1)
        axes.text(
            step,
            0.99,
            f" round {number + 1}",
            transform=axes.get_xaxis_transform(),
            va="top",
            size=7,
            color=MUTED,
            in_layout=False,
            clip_on=True,
        )
