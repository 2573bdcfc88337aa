"""What a study found, in plain sentences."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd

from tiltlab.analysis.causes import Explanation
from tiltlab.analysis.comparisons import Comparison
from tiltlab.analysis.drift import ROUNDING
from tiltlab.analysis.headline import Headline
from tiltlab.analysis.results import Results
from tiltlab.findings.advice import advice
from tiltlab.findings.causes import causes
from tiltlab.findings.changes import MOST_TOLD, ONE_BY_ONE, change, collapsed, moved, ways
from tiltlab.findings.choice import choice
from tiltlab.findings.holds import holds
from tiltlab.wording import Finding, counted, interval, listed, sentence, stage_title

ORDER = (
    "failed",
    "unfinished",
    "collapse",
    "choice",
    "effect",
    "drift",
    "reading",
    "cause",
    "hold",
    "doubt",
    "warning",
    "held",
    "unclear",
    "caveat",
    "invalid",
)


def findings(results: Results, frontier: pd.DataFrame, explanations: Iterable[Explanation]) -> list[Finding]:
    found = [*_progress(results), *collapsed(results), *moved(results), *advice(results)]
    found += [*choice(results, frontier), *_doubts(results), *holds(results)]
    found += [one for explanation in explanations for one in causes(results, explanation)]
    for headline, comparisons in results.comparisons.items():
        if not comparisons and headline.about.has_level:
            found += _level(results, headline)
    found += [*_unmoved(results, "held"), *_unmoved(results, "unclear"), *_invalid(results)]
    return sorted(found, key=lambda finding: ORDER.index(finding.kind))


def _progress(results: Results) -> Iterator[Finding]:
    for (what, cause), rows in list(results.failures.groupby(["what", "cause"], sort=False))[:ONE_BY_ONE]:
        yield Finding("failed", f"The step {what} failed in {listed(_runs(results, rows), most=3)}.", cause)
    planned = results.measurements.drop_duplicates("key")
    if not planned.done.all():
        done = f"{planned.done.sum()} of {counted(len(planned), 'measurement')}"
        yield Finding("unfinished", f"The study is unfinished: {done} are done.")


def _unmoved(results: Results, verdict: str) -> Iterator[Finding]:
    """One for each stage or kind of comparison, and each set of subjects, with the metrics that have that verdict."""
    metrics: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for headline, comparisons in results.comparisons.items():
        groups = defaultdict(list)
        for one in comparisons:
            groups[_when(one)].append(one)
        for when, group in groups.items():
            if own := [
                one for one in group if one.verdict == verdict and not one.collapses and not _disputed(one)
            ]:
                every = len(own) == len(group) > 2
                who = (
                    f"every {own[0].noun}" if every else listed((one.subject for one in own), most=ONE_BY_ONE)
                )
                where = f"{when}{f', in {who}' * bool(who and own[0].stage != 'template')}"
                metrics[where][_bounds(own)].append(headline.title)
    opening = "Held inside the margin" if verdict == "held" else "Not shown to have moved or to have held"
    for where, by_bounds in metrics.items():
        names = (f"{listed(titles, most=len(titles))} ({bounds})" for bounds, titles in by_bounds.items())
        yield Finding(verdict, f"{opening} {where}: {'; '.join(names)}.")


def _when(one: Comparison) -> str:
    if one.stage == "template":
        return f"when {one.subject.removesuffix(' in its template')} is given its own chat template"
    return (
        f"during {stage_title(one.stage)}"
        if one.kind == "drift" and not one.between_models
        else f"against {one.against}"
    )


def _bounds(alike: list[Comparison]) -> str:
    if alike[0].verdict == "held":
        margin = max(one.margin for one in alike)
        return f"±{float(f'{margin:.2g}'):g}" if margin > ROUNDING else "exactly"
    needed = float(np.max([one.needed for one in alike]))
    what = "seed" if alike[0].seeds > 1 else "item"
    if not np.isfinite(needed):
        return "more items are needed"
    return f"about {counted(int(float(f'{needed + 0.5:.2g}')), what)} would settle it"


def _disputed(one: Comparison) -> bool:
    """Single runs moved, and the seeds together settle nothing."""
    return one.verdict == "unclear" and bool(one.rose or one.fell)


def _doubts(results: Results) -> Iterator[Finding]:
    """One for each subject and comparison, those with most metrics first."""
    found = defaultdict(list)
    for headline, comparisons in results.comparisons.items():
        for one in filter(_disputed, comparisons):
            found[f"{_when(one)}{f', in {one.subject}' * bool(one.subject)}"].append((headline.title, one))
    for where, own in sorted(found.items(), key=lambda group: -len(group[1]))[:MOST_TOLD]:
        each = (f"{title} {ways(one)}, with a mean of {change(one)}; {_bounds([one])}." for title, one in own)
        yield Finding(
            "doubt",
            f"Single runs moved {where}, but {counted(own[0][1].seeds, 'seed')} cannot tell that from chance: "
            f"{listed(title for title, _ in own)}.",
            " ".join([*each, "Those intervals are not corrected for the other comparisons."]),
        )
    if any(
        one.kind == "arm" and one.moved and one.seeds == 1
        for own in results.comparisons.values()
        for one in own
    ):
        yield Finding(
            "caveat", "One seed describes only these runs. Add seeds to tell a setting's effect from chance."
        )


def _level(results: Results, headline: Headline) -> Iterator[Finding]:
    """With nothing to compare, the reading itself is the finding."""
    rows = headline.of(results.readings)
    for row in rows[rows.valid].drop_duplicates(["checkpoint", "value"]).tail(ONE_BY_ONE).itertuples():
        value = interval(row.value, row.low, row.high, unit=headline.about.unit)
        where = _places(results, rows[(rows.checkpoint == row.checkpoint) & (rows.value == row.value)])
        yield Finding("reading", f"{headline.title} is {value} at {where}.", sentence(row.note))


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
            reasons[headline.instrument, where] = whose + sentence(note)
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
