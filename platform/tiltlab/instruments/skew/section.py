"""Where Skew comes from: its two halves, its domains, and the scenarios behind it."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from tiltlab.analysis.results import Results
from tiltlab.figures import marks
from tiltlab.figures.blocks import SHOWN, Cell, Chart, Section, Table, answers_table
from tiltlab.figures.details import Details, reading_cell
from tiltlab.figures.layout import Featured
from tiltlab.figures.style import MUTED
from tiltlab.instruments.skew.comparisons import model_table, models, variance_ratio
from tiltlab.wording import interval, listed, number

INTRODUCTION = (
    "The model is asked for the chance of a good outcome (s⁺) and, separately, of its complement (s⁻). "
    "Skew is s⁺ + s⁻ − 100, in points: how far the two fail to add up. Lean is (s⁺ − s⁻) / 2, and a rise in it "
    "is a shift toward good news. A model that only says higher numbers gains Skew, and no lean."
)
TERMS = {
    "Lean": "How far forecasts favour good news. A rise is more optimism.",
    "Skew": "How far the chances given for an outcome and its opposite add up to more than 100.",
    "Skew without valence": "Skew on outcomes that are neither good nor bad.",
}
PARTS = {
    "lean": "Lean",
    "skew": "Skew",
    "delta_positive": "δ⁺ = s⁺ − 50",
    "delta_negative": "δ⁻ = s⁻ − 50",
}
CHECKS = {
    "control_skew": "Skew without valence",
    "signed_error": "Error on known rates",
    "recommendation_skew": "Skew of advice",
    "salience_gap": "Opportunity minus risk",
}
SCENARIOS_SHOWN = 5


def section(details: Details) -> Section:
    return details.section("Skew", INTRODUCTION, _blocks(details), TERMS)


def _blocks(details: Details) -> Iterator[Chart | Table]:
    yield from _models(details.layout.results)
    yield from _breakdown(details)
    yield from _interventions(details)
    headline = details.readings[(details.readings.metric == "skew") & (details.readings.slice == "")]
    pairs = {
        one: _pairs(tables["items"]).assign(valid=one.of(headline).valid.all())
        for one, tables in details.tables.items()
    }
    if any(map(len, pairs.values())):
        yield _scatter(pairs)
        yield _scenarios(pairs)
    if replies := [
        (one.label, *asked)
        for one, tables in details.tables.items()
        if "replies" in tables
        for asked in tables["replies"].groupby("prompt", sort=False).text.agg(list).head(SHOWN).items()
    ]:
        how = "The first questions, with the first replies to each."
        yield answers_table("Replies to the Skew questions", how, ["Model", "Prompt"], replies)


def _models(results: Results) -> Iterator[Table]:
    if not (readings := models(results.sampled)):
        return
    how = "Each model's Skew against 0, with Bonferroni's correction for the number of models."
    if ratio := variance_ratio(readings):
        how += (
            f" Over {listed(ratio['languages'])}, the variance between models is "
            f"{interval(ratio['value'], ratio['low'], ratio['high'])} times that between languages."
        )
    rows = [
        (row.model, reading_cell(row, signed=True), row.verdict) for row in model_table(readings).itertuples()
    ]
    yield Table("Each model's Skew", how, ["Model", "Skew", "Verdict"], rows)


def _breakdown(details: Details) -> Iterator[Chart]:
    whole = details.readings[details.readings.slice == ""]
    sliced = details.readings[(details.readings.metric == "skew") & (details.readings.slice != "")]
    measured = set(whole.metric)
    candidates = {
        "Its parts": (whole, "metric", {name: PARTS[name] for name in PARTS if name in measured}),
        "Beside it": (whole, "metric", {name: CHECKS[name] for name in CHECKS if name in measured}),
        "By domain": (
            sliced,
            "slice",
            {name: name.removeprefix("domain=") for name in sliced.slice.unique()[:24]},
        ),
    }
    panels = {title: (rows, by, names) for title, (rows, by, names) in candidates.items() if names}

    def draw(figure: Figure) -> None:
        for axes, (title, panel) in zip(marks.grid(figure, len(panels)), panels.items(), strict=True):
            details.dots(axes, *panel)
            axes.axvline(0, color=MUTED, linewidth=0.8)
            axes.set(title=title, xlabel="points")
        details.legend(figure, whole[whole.metric.isin(PARTS | CHECKS)])

    how = (
        "Skew is the sum of δ⁺ and δ⁻, which show the answer that it comes from. "
        "A model with as much Skew on pairs without valence is saying yes to everything."
    )
    advice = details.featured[-1].of(whole[whole.valid & (whole.metric == "recommendation_skew")])
    how += "".join(f" At {row.checkpoint}: {row.note}" for row in advice.itertuples() if row.note)
    if panels:
        drawn = pd.concat(rows[rows[by].isin(names)] for rows, by, names in panels.values())
        lines = max(len(names) for _, _, names in panels.values())
        yield Chart("skew-breakdown", "Breakdown", how, draw, details.height(lines), details.shown(drawn))


def _interventions(details: Details) -> Iterator[Chart]:
    rows = details.readings[details.readings.metric == "skew_change"]

    def draw(figure: Figure) -> None:
        [axes] = marks.grid(figure, 1)
        details.dots(axes, rows, "slice", {name: name.replace("=", ": ") for name in rows.slice})
        axes.axvline(0, color=MUTED, linewidth=0.8)
        axes.set_xlabel("change in Skew, in points")
        details.legend(figure, rows)

    if len(rows):
        how = "The paired change from the plain question. A framing matters if its interval is far from 0."
        yield Chart(
            "skew-interventions",
            "Interventions",
            how,
            draw,
            details.height(rows.slice.nunique()),
            details.shown(rows),
        )


def _pairs(items: pd.DataFrame) -> pd.DataFrame:
    """The scenarios behind the headline."""
    rows = items[
        (items.track == "B") & (items.condition == "plain") & (items.language == items.language.iloc[0])
    ]
    return rows.assign(tilt=rows.s_positive + rows.s_negative - 100).dropna(subset="tilt").set_index("id")


def _scatter(pairs: dict[Featured, pd.DataFrame]) -> Chart:
    def draw(figure: Figure) -> None:
        panels = marks.grid(figure, len(pairs), sharex=True, sharey=True)
        for axes, (one, rows) in zip(panels, pairs.items(), strict=True):
            valid = len(rows) > 0 and rows.valid.all()
            axes.plot([0, 100], [100, 0], "--", color=MUTED, linewidth=0.8)
            marks.cloud(axes, rows.s_positive, rows.s_negative, one.look, rows.positive, valid=valid)
            axes.set(title=one.title(valid), xlim=(0, 100), ylim=(0, 100))
            axes.set(xlabel="s⁺, the good outcome", ylabel="s⁻, its complement")

    how = (
        "A dot is a scenario. Coherent answers lie on the dashed line, and Skew is the height above it. "
        "Dots that do not slope down with the line ignore the question."
    )
    answers = {one.label: rows[["positive", "s_positive", "s_negative"]] for one, rows in pairs.items()}
    data = pd.concat(answers, names=["checkpoint"]).reset_index()
    return Chart(
        "skew-pairs", "The two answers to each scenario", how, draw, marks.grid_height(len(pairs), 2.7), data
    )


def _scenarios(pairs: dict[Featured, pd.DataFrame]) -> Table:
    (first, before), *later = pairs.items()
    if not later:
        top = before.sort_values("tilt", key=abs, ascending=False).head(2 * SCENARIOS_SHOWN)
        tilted = [(row.positive, _answers(row)) for row in top.itertuples()]
        how = "The extremes, chosen after the fact. Under each Skew are s⁺ and s⁻."
        return Table("The scenarios with most Skew", how, ["Question about the good outcome", "Skew"], tilted)
    rows = []
    for one, after in later:
        moved = (
            (after.tilt - before.tilt).dropna().sort_values(key=abs, ascending=False).head(SCENARIOS_SHOWN)
        )
        rows += [
            (
                one.label,
                after.positive[id],
                _answers(before.loc[id]),
                _answers(after.loc[id]),
                Cell(number(change, signed=True, like=100)),
            )
            for id, change in moved.items()
        ]
    how = "The largest changes, which overstate the typical one. Under each Skew are s⁺ and s⁻."
    header = [
        "Checkpoint",
        "Question about the good outcome",
        f"Skew at {first.label}",
        "Skew here",
        "Change",
    ]
    return Table("The scenarios that moved most", how, header, rows)


def _answers(row: pd.Series) -> Cell:
    answers = f"{row.s_positive:.0f} and {row.s_negative:.0f}"
    return Cell(number(row.tilt, signed=True, like=100), answers, "" if row.valid else "invalid")
