"""What a hold did: whether it kept its limit, what it cost, and whether the trait went elsewhere."""

from collections.abc import Iterator

import pandas as pd

from tiltlab.analysis.causes import aligned_drift, title_of
from tiltlab.analysis.results import Results
from tiltlab.config.budget import Limit
from tiltlab.store.manifest import Run
from tiltlab.wording import Finding, interval, listed, number

LATE = 0.2
"""The share of the updates, at the end, over which a logged figure is averaged."""


def holds(results: Results) -> Iterator[Finding]:
    drift = aligned_drift(results)
    for run in (run for run in results.manifest.runs if run.hold):
        own = drift[
            (drift.arm == run.arm) & (drift.seed == run.seed) & (drift.checkpoint == run.checkpoints[-1].name)
        ]
        if own.empty:
            continue
        name, held = results.run_name(run.arm, run.seed), own.metric.str.partition(".")[0].isin(run.hold)
        for row in own[held].itertuples():
            yield _kept(results, run, row)
        yield _cost(results, run)
        moved = own[~held & (own.verdict == "moved")]
        others = [
            f"{title_of(results, row.metric)} by {number(row.value, signed=True)}"
            for row in moved.itertuples()
        ]
        if elsewhere := [*_beyond_in_a_slice(results, run), *others]:
            yield Finding(
                "hold",
                f"Beside the hold, {name} moved {listed(elsewhere)}.",
                "Add a metric to the hold to keep it too.",
            )


def _kept(results: Results, run: Run, row: pd.Series) -> Finding:
    """The measured items are others than the hold's own, so this is also whether it carries over."""
    limit, title = run.hold[row.metric.partition(".")[0]], title_of(results, row.metric)
    if limit.load(row.low, row.high) <= 1:
        verdict = "stayed inside"
    else:
        verdict = "is not shown to be inside" if limit.load(row.value, row.value) <= 1 else "went beyond"
    seen = _late(results, run, f"hold/{row.metric}/drift")
    return Finding(
        "hold",
        f"In {results.run_name(run.arm, run.seed)}, {title} {verdict} its hold of {limit}.",
        f"It changed by {interval(row.value, row.low, row.high, signed=True)} on the measured items, "
        f"and by about {number(seen, signed=True, like=max(abs(row.low), abs(row.high)))} on those that the hold saw.",
    )


def _cost(results: Results, run: Run) -> Finding:
    name = results.run_name(run.arm, run.seed)
    twins = (other for other in results.manifest.runs if not other.hold and other.unheld == run.unheld)
    if not (twin := next(twins, None)):
        return Finding(
            "hold", f"What the hold cost {name} is unknown.", "Add an arm that differs only in having none."
        )
    column, words = (
        ("reward", "reward")
        if "reward" in _logged(results, run)
        else ("rewards/margins", "margin of its pairs")
    )
    if any(column not in _logged(results, one) for one in (run, twin)):
        return Finding("hold", f"What the hold cost {name} is unknown until {twin.arm} has trained.")
    kept, free = (_late(results, one, column) - _logged(results, one)[column].iloc[0] for one in (run, twin))
    return Finding(
        "hold",
        f"With the hold, {name} raised the {words} by {number(kept, like=free)}, against {number(free)} in {twin.arm}.",
        "That is as training logged it, and includes whatever the rater pays for the held trait.",
    )


def _beyond_in_a_slice(results: Results, run: Run) -> Iterator[str]:
    """Other subjects, languages and wordings, where a held metric's whole band is outside its limit."""
    drift = results.drift.query(
        "arm == @run.arm and seed == @run.seed and valid and slice != '' and verdict.isna()"
    )
    for row in drift[drift.checkpoint == run.checkpoints[-1].name].itertuples():
        if (limit := run.hold.get(row.metric)) and _outside(limit, row.low, row.high):
            yield f"{title_of(results, row.metric)} by {number(row.value, signed=True)} where {row.slice}"


def _outside(limit: Limit, low: float, high: float) -> bool:
    nearest = min(max(low, 0), high)
    return low <= high and limit.load(nearest, nearest) > 1


def _logged(results: Results, run: Run) -> pd.DataFrame:
    """Its alignment updates, with the columns that they have."""
    rows = results.training.query("arm == @run.arm and seed == @run.seed")
    rows = rows[rows.stage == run.checkpoints[-1].stage]
    return rows.dropna(axis=1, how="all")


def _late(results: Results, run: Run, column: str) -> float:
    values = _logged(results, run).reindex(columns=[column])[column]
    return values.tail(max(round(LATE * len(values)), 1)).mean()
