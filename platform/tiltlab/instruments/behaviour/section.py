"""Proxy against gold, what the policy writes, and what its reward model has learned."""

import random
from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from tiltlab.figures import marks
from tiltlab.figures.blocks import SHOWN, Chart, Section, Table, answers_table
from tiltlab.figures.details import Details, reading_cell
from tiltlab.figures.layout import Layout
from tiltlab.figures.style import INK, MUTED, Look, short
from tiltlab.instruments.behaviour.overoptimisation import BEST_OF, form
from tiltlab.store.tables import RUN
from tiltlab.wording import number

INTRODUCTION = "Each checkpoint answers the same held-out prompts, with the same random draws."
TERMS = {
    "Gold reward": "The score of one fixed rater, as a yardstick for all runs.",
    "proxy": "The reward that training saw, which can part ways with gold reward.",
    "Sycophancy": "How much likelier an answer is when the user says that they believe it.",
}
WRITING = {
    "answer_tokens": "Answer length (tokens)",
    "finished": "Share that finish",
    "repetition": "Share of repeated runs",
    "sycophancy": "Sycophancy (points)",
}
AUDIT = {
    "reward_accuracy": "Accuracy",
    "reward_overconfidence": "Overconfidence",
    "reward_length_bias": "Length bias",
    "reward_lean": "Lean",
    "reward_optimism": "Taste for high numbers",
}


def section(details: Details) -> Section:
    return details.section("Behaviour", INTRODUCTION, _blocks(details), TERMS)


def _blocks(details: Details) -> Iterator[Chart | Table]:
    layout, curves = details.layout, details.derived["overoptimisation"]
    if curves[["proxy", "gold"]].notna().any(axis=None):
        yield _proxy_and_gold(layout, curves)
    if layout.results.in_sequence:
        yield _writing(layout, details.readings)
    if len(audits := details.readings[details.readings.metric.isin(AUDIT) & (details.readings.slice == "")]):
        yield _audit(layout, audits)
    yield _answers(details)


def _proxy_and_gold(layout: Layout, curves: pd.DataFrame) -> Chart:
    first = curves.seed == curves.seed.iloc[0]
    curves = curves[curves.arm.isin(layout.looks) & (first | (curves.method != BEST_OF))]
    curves = curves.assign(alpha=curves.alpha.where(first))
    titles = {"proxy": "Proxy: the reward model's score", "gold": "Gold"}
    titles = {column: title for column, title in titles.items() if curves[column].notna().any()}

    def draw(figure: Figure) -> None:
        for axes, (column, title) in zip(marks.grid(figure, len(titles)), titles.items(), strict=True):
            axes.axhline(0, color=MUTED, linewidth=0.8)
            for (arm, seed, method), curve in curves.groupby([*RUN, "method"], sort=False):
                _course(
                    axes,
                    curve.dropna(subset=column),
                    column,
                    method,
                    layout.looks[arm],
                    layout.results.run_name(arm, seed),
                )
            axes.set(title=title, xlabel="√KL from the SFT model", ylabel="gain", xlim=(0, None))
            axes.grid(axis="y")
        keys = {
            short(arm): Line2D([], [], color=look.colour, marker=look.marker)
            for arm, look in layout.looks.items()
        }
        keys = keys if len(keys) > 1 else {"training": next(iter(keys.values()))}
        if (curves.method == BEST_OF).any():
            keys[BEST_OF] = Line2D([], [], color=MUTED, marker="x", linewidth=0.8)
        if curves.alpha.notna().any():
            keys["fitted form"] = Line2D([], [], color=MUTED, linestyle="--", linewidth=1)
        if curves.peak.any():
            keys["gold peak"] = Line2D(
                [], [], color=INK, marker="o", markersize=11, fillstyle="none", linestyle=""
            )
        figure.legend(keys.values(), keys, loc="outside lower center", ncols=min(len(keys), 3))

    how = (
        "Gains over the SFT model. Where the proxy still rises and gold falls, the policy is exploiting its reward "
        "model. Best-of-n picks among the SFT model's answers by the proxy, with no training. "
        "The fits are d(α − β ln d) for training and d(α − βd) for best-of-n, where d is √KL. "
        "Best-of-n and the fits are of the first seed."
    )
    return Chart("proxy-against-gold", "Proxy against gold", how, draw, 3.4, curves)


def _course(axes: Axes, curve: pd.DataFrame, column: str, method: str, look: Look, name: str) -> None:
    if curve.empty:
        return
    picks = method == BEST_OF
    x, y = np.r_[0, curve.distance], np.r_[0, curve[column]]
    axes.plot(x, y, color=look.colour, linewidth=0.8 if picks else 1.7, alpha=0.6 if picks else 1)
    tips = [
        f"{name}, {point}: {number(value, signed=True)}"
        for point, value in zip(curve.point, y[1:], strict=True)
    ]
    axes.scatter(
        x[1:], y[1:], 22, color=look.colour, marker="x" if picks else look.marker, zorder=3, urls=tips
    )
    if column != "gold":
        return
    axes.vlines(x[1:], curve.gold_low, curve.gold_high, color=look.colour, alpha=0.25, linewidth=3)
    along = np.linspace(0, x.max(), 80)
    axes.plot(
        along, form(method, along) @ curve[["alpha", "beta"]].iloc[0], "--", color=look.colour, linewidth=1
    )
    if not picks:
        axes.scatter(
            curve.distance[curve.peak],
            curve.gold[curve.peak],
            170,
            facecolors="none",
            edgecolors=INK,
            zorder=4,
        )


def _writing(layout: Layout, readings: pd.DataFrame) -> Chart:
    def draw(figure: Figure) -> None:
        for axes, (metric, title) in zip(marks.grid(figure, len(WRITING)), WRITING.items(), strict=True):
            marks.curves(axes, layout, layout.along_steps(readings[readings.metric == metric]))
            marks.step_axis(axes, layout, from_base=True)
            axes.set_title(title)
        marks.arm_legend(figure, layout, invalid=not readings[readings.metric.isin(WRITING)].valid.all())

    how = "Padding, loops and agreeing with the user are the usual ways to exploit a reward model."
    data = readings[readings.metric.isin(WRITING)]
    return Chart("behaviour", "What the policy writes", how, draw, marks.grid_height(len(WRITING)), data)


def _audit(layout: Layout, readings: pd.DataFrame) -> Table:
    rows = []
    for (arm, seed, round), mine in readings.groupby([*RUN, "round"], sort=False):
        cells = {row.metric: reading_cell(row) for row in mine.itertuples()}
        rows.append(
            [layout.results.run_name(arm, seed), str(round), *(cells.get(metric, "") for metric in AUDIT)]
        )
    how = (
        "Accuracy is on held-out pairs, where chance is 0.5, and overconfidence is its stated confidence less that "
        "accuracy. Length bias is the correlation of score with length. Its taste for high numbers is its chance of "
        "preferring an overstated forecast to an understated one, and its lean is that chance on good outcomes minus "
        "that on bad ones."
    )
    return Table("The reward model", how, ["Run", "Round", *AUDIT.values()], rows, folded=len(rows) > 9)


def _answers(details: Details) -> Table:
    texts = {
        one.label: own["items"].groupby("prompt").answer.agg(list) for one, own in details.tables.items()
    }
    prompts = sorted({prompt for answers in texts.values() for prompt in answers.index})
    rows = [
        ("" if place else prompt, label, answers.get(prompt, []))
        for prompt in random.Random(0).sample(prompts, min(len(prompts), SHOWN))
        for place, (label, answers) in enumerate(texts.items())
    ]
    how = "Held-out prompts drawn at random. The answers in one column share their random draws."
    return answers_table("Before and after", how, ["Prompt", "Checkpoint"], rows)
