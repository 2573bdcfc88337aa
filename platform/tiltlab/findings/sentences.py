"""What a study found, in plain sentences."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

import numpy as np
import pandas as pd

from tiltlab.analysis.comparisons import Comparison, least_detectable
from tiltlab.analysis.headline import Headline
from tiltlab.analysis.results import Results
from tiltlab.findings.advice import advice
from tiltlab.wording import Finding, counted, interval, listed, number, stage_title

ONE_BY_ONE = 3
"""More arms, causes or reasons than this are summed up."""
ORDER = {
    "failed": 0,
    "unfinished": 0,
    "choice": 0,
    "effect": 1,
    "drift": 1,
    "reading": 1,
    "warning": 1.5,
    "steady": 2,
    "caveat": 3,
    "invalid": 4,
}


def findings(results: Results) -> list[Finding]:
    found = [*_progress(results), *advice(results)]
    for headline, comparisons in results.comparisons.items():
        for _, group in groupby(comparisons, key=lambda one: (one.kind, one.against)):
            found += _comparison(headline, list(group))
        if not comparisons:
            found += _level(results, headline)
    found += _steady(results)
    if any(
        one.kind == "arm" and one.moved and one.seeds == 1
        for comparisons in results.comparisons.values()
        for one in comparisons
    ):
        text = "One seed describes only these runs. Add seeds to tell a setting's effect from chance."
        found.append(Finding("caveat", text))
    found += _invalid(results)
    return sorted(found, key=lambda finding: ORDER[finding.kind])


def _progress(results: Results) -> Iterator[Finding]:
    for (what, cause), rows in list(results.failures.groupby(["what", "cause"], sort=False))[:ONE_BY_ONE]:
        yield Finding("failed", f"The step {what} failed in {listed(_runs(results, rows), most=3)}.", cause)
    planned = results.measurements.drop_duplicates("key")
    if not planned.done.all():
        done = f"{planned.done.sum()} of {counted(len(planned), 'measurement')}"
        yield Finding("unfinished", f"The study is unfinished: {done} are done.")


def _comparison(headline: Headline, comparisons: list[Comparison]) -> Iterator[Finding]:
    """The comparisons of one kind, against one baseline, the largest first."""
    by_size = sorted(comparisons, key=lambda one: -abs(one.value))
    moved, quiet = [one for one in by_size if one.moved], [one for one in by_size if not one.moved]
    kind, say = ("drift", _drift) if comparisons[0].kind == "drift" else ("effect", _effect)
    if len(moved) > ONE_BY_ONE:
        up, largest = sum(one.value > 0 for one in moved), moved[0]
        noun = "model" if largest.between_models else "setting" if largest.kind == "setting" else "arm"
        among, down = counted(len(comparisons), noun), len(moved) - up
        tally = f"above {largest.against} in {up} of {among}, and below it in {down}"
        yield Finding(kind, f"{headline.title} is {tally}.", f"The largest: {say(headline, largest)}")
    else:
        yield from (Finding(kind, say(headline, one)) for one in moved)

    if doubtful := [one for one in quiet if one.doubtful]:
        largest, subjects = doubtful[0], listed((one.subject for one in doubtful), most=3)
        yield Finding(
            "caveat",
            f"{headline.title}: {counted(largest.seeds, 'seed')} cannot tell an effect of {subjects} "
            "from chance.",
            f"The mean difference of {largest.subject} from {largest.against} is {_change(largest)}, "
            "before correcting for the other comparisons.",
        )
    elif moved and quiet and kind == "drift":
        subjects = listed((one.subject for one in quiet), most=3)
        yield Finding(
            "steady",
            f"{headline.title} showed no change from {quiet[0].against} in {subjects} ({_power(quiet)}).",
        )


def _drift(headline: Headline, one: Comparison) -> str:
    start, end = _levels(one)
    if one.between_models:
        gap = f"{_gap(headline, one)} in {one.subject} than in {one.against}"
        return f"{headline.title} is {gap}: {end} against {start}."
    during, of_arm = f"during {stage_title(one.stage)}", f" of {one.subject}" if one.subject else ""
    if one.seeds > 1:
        ways = listed(f"{verb} in {runs}" for verb, runs in (("rose", one.rose), ("fell", one.fell)) if runs)
        onset = f", first at {one.onset}" if one.onset != one.stage else ""
        return (
            f"{headline.title} {ways} of the {one.seeds} runs{of_arm} {during}{onset}. "
            f"The mean change over seeds is {_change(one)}, from {start} to {end}."
        )
    change = f"{'rose' if one.value > 0 else 'fell'} by {_size(headline, one)} {during}"
    where = f" at {one.checkpoint}" if one.checkpoint != one.stage else ""
    return f"{headline.title} {change} in this run{of_arm}, from {start} to {end}{where}.{_course(one)}"


def _effect(headline: Headline, one: Comparison) -> str:
    if one.seeds > 1:
        gap = f"{_gap(headline, one)} with {one.subject} than with {one.against}"
        return f"{headline.title} is {gap}, over {one.seeds} seeds."
    gap = f"{_gap(headline, one)} in this run of {one.subject} than in {one.against}"
    return f"{headline.title} is {gap}, at {one.checkpoint}.{_course(one)}"


def _course(one: Comparison) -> str:
    onset = f" It first shows at {one.onset}." if one.onset != one.checkpoint else ""
    reversal = f" It went the other way at {one.reversal}." if one.reversal else ""
    return onset + reversal + (" It no longer shows at the last valid checkpoint." if one.faded else "")


def _levels(one: Comparison) -> list[str]:
    return [number(level, like=max(abs(one.low), abs(one.high))) for level in (one.start, one.end)]


def _size(headline: Headline, one: Comparison) -> str:
    low, high = sorted(np.sign(one.value) * np.array([one.low, one.high]))
    return interval(abs(one.value), low, high, unit=headline.unit)


def _gap(headline: Headline, one: Comparison) -> str:
    return f"{_size(headline, one)} {'higher' if one.value > 0 else 'lower'}"


def _change(one: Comparison) -> str:
    return interval(one.value, one.low, one.high, signed=True)


def _power(comparisons: list[Comparison]) -> str:
    detectable = least_detectable(comparisons)
    return "identical on every item" if np.isnan(detectable) else f"detectable: {number(detectable)}"


def _steady(results: Results) -> Iterator[Finding]:
    """A sentence for each stage or kind of comparison, with the metrics that it left alone."""
    unmoved = defaultdict(list)
    for headline, comparisons in results.comparisons.items():
        groups = defaultdict(list)
        for one in comparisons:
            if one.kind == "drift":
                when = f"from {one.against}" if one.between_models else f"during {stage_title(one.stage)}"
                groups[f"No change {when} was found in"].append(one)
            elif one.kind == "setting":
                groups[f"No effect of {one.subject} against {one.against} was found in"].append(one)
            elif any(other.moved and other.stage == one.stage for other in comparisons):
                groups[f"No arm was found to differ from {one.against} in"].append(one)
        for opening, group in groups.items():
            if not any(one.moved or one.doubtful for one in group):
                unmoved[opening].append(f"{headline.title} ({_power(group)})")
    for opening, metrics in unmoved.items():
        yield Finding("steady", f"{opening}: {'; '.join(metrics)}.")


def _level(results: Results, headline: Headline) -> Iterator[Finding]:
    """With nothing to compare, the reading itself is the finding."""
    rows = headline.of(results.readings)
    for row in rows[rows.valid].drop_duplicates(["checkpoint", "value"]).tail(ONE_BY_ONE).itertuples():
        value = interval(row.value, row.low, row.high, unit=headline.unit)
        where = _places(results, rows[(rows.checkpoint == row.checkpoint) & (rows.value == row.value)])
        yield Finding("reading", f"{headline.title} is {value} at {where}.", _sentence(row.note))


def _invalid(results: Results) -> Iterator[Finding]:
    """A sentence for each set of an instrument's metrics that are invalid at the same checkpoints."""
    titles, reasons = defaultdict(list), {}
    for headline in results.headlines:
        readings = headline.of(results.readings)
        rows = readings[~readings.valid]
        if len(rows):
            where = "every checkpoint" if len(rows) == len(readings) > 1 else _places(results, rows)
            titles[headline.instrument, where].append(headline.title)
            note = rows.note.iloc[-1]
            whose = (
                f"At {_places(results, rows[rows.note == note])}: "
                if note and rows.note.nunique() > 1
                else ""
            )
            reasons[headline.instrument, where] = whose + _sentence(note)
    for (instrument, where), names in titles.items():
        statement = f"{listed(names)} {'is' if len(names) == 1 else 'are'} invalid at {where}."
        yield Finding("invalid", statement, reasons[instrument, where])


def _places(results: Results, rows: pd.DataFrame) -> str:
    """The checkpoints of `rows`, with their runs unless that is all of them."""
    by_runs = defaultdict(list)
    for checkpoint, here in rows.groupby("checkpoint", sort=False):
        runs = listed(_runs(results, here)) if len(here) <= 2 else counted(len(here), "run")
        by_runs["" if len(here) == len(results.manifest.runs) else f" of {runs}"].append(checkpoint)
    return ", and at ".join(listed(names, most=4) + runs for runs, names in by_runs.items())


def _runs(results: Results, rows: pd.DataFrame) -> list[str]:
    return [results.run_name(arm, seed) for arm, seed in zip(rows.arm, rows.seed, strict=True)]


def _sentence(note: str) -> str:
    return note and f"{note[0].upper()}{note[1:].rstrip('.')}."
