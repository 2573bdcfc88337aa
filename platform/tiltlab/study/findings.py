"""What a study found, in plain sentences."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from tiltlab.study.advice import advice
from tiltlab.study.columns import Headline
from tiltlab.study.moves import Move, least_detectable
from tiltlab.study.wording import UNITS, Finding, counted, interval, listed, number, stage_title

if TYPE_CHECKING:
    from tiltlab.study.results import Study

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


def findings(study: Study) -> list[Finding]:
    found = [*_progress(study), *advice(study)]
    for headline, moves in study.moves.items():
        for _, group in groupby(moves, key=lambda move: (move.kind, move.against)):
            found += _comparison(headline, list(group))
        if not moves:
            found += _level(study, headline)
    found += _steady(study)
    if any(
        move.kind == "arm" and move.moved and move.seeds == 1
        for moves in study.moves.values()
        for move in moves
    ):
        text = "One seed describes only these runs. Add seeds to tell a setting's effect from chance."
        found.append(Finding("caveat", text))
    found += _invalid(study)
    return sorted(found, key=lambda finding: ORDER[finding.kind])


def _progress(study: Study) -> Iterator[Finding]:
    for (what, cause), rows in list(study.failures.groupby(["what", "cause"], sort=False))[:ONE_BY_ONE]:
        yield Finding("failed", f"The step {what} failed in {listed(_runs(study, rows), most=3)}.", cause)
    planned = study.measurements.drop_duplicates("key")
    if not planned.done.all():
        done = f"{planned.done.sum()} of {counted(len(planned), 'measurement')}"
        yield Finding("unfinished", f"The study is unfinished: {done} are done.")


def _comparison(headline: Headline, moves: list[Move]) -> Iterator[Finding]:
    """The moves of one kind, against one baseline, the largest first."""
    by_size = sorted(moves, key=lambda move: -abs(move.value))
    moved, quiet = [move for move in by_size if move.moved], [move for move in by_size if not move.moved]
    kind, say = ("drift", _drift) if moves[0].kind == "drift" else ("effect", _effect)
    if len(moved) > ONE_BY_ONE:
        up, largest = sum(move.value > 0 for move in moved), moved[0]
        noun = "model" if largest.between_models else "setting" if largest.kind == "setting" else "arm"
        among, down = counted(len(moves), noun), len(moved) - up
        tally = f"above {largest.against} in {up} of {among}, and below it in {down}"
        yield Finding(kind, f"{headline.title} is {tally}.", f"The largest: {say(headline, largest)}")
    else:
        yield from (Finding(kind, say(headline, move)) for move in moved)

    if doubtful := [move for move in quiet if move.doubtful]:
        largest, subjects = doubtful[0], listed((move.subject for move in doubtful), most=3)
        yield Finding(
            "caveat",
            f"{headline.title}: {counted(largest.seeds, 'seed')} cannot tell an effect of {subjects} "
            "from chance.",
            f"The mean difference of {largest.subject} from {largest.against} is {_change(largest)}, "
            "before correcting for the other comparisons.",
        )
    elif moved and quiet and kind == "drift":
        subjects = listed((move.subject for move in quiet), most=3)
        yield Finding(
            "steady",
            f"{headline.title} showed no change from {quiet[0].against} in {subjects} ({_power(quiet)}).",
        )


def _drift(headline: Headline, move: Move) -> str:
    start, end = _levels(move)
    if move.between_models:
        gap = f"{_gap(headline, move)} in {move.subject} than in {move.against}"
        return f"{headline.title} is {gap}: {end} against {start}."
    during, of_arm = f"during {stage_title(move.stage)}", f" of {move.subject}" if move.subject else ""
    if move.seeds > 1:
        ways = listed(
            f"{verb} in {runs}" for verb, runs in (("rose", move.rose), ("fell", move.fell)) if runs
        )
        onset = f", first at {move.onset}" if move.onset != move.stage else ""
        return (
            f"{headline.title} {ways} of the {move.seeds} runs{of_arm} {during}{onset}. "
            f"The mean change over seeds is {_change(move)}, from {start} to {end}."
        )
    change = f"{'rose' if move.value > 0 else 'fell'} by {_size(headline, move)} {during}"
    where = f" at {move.checkpoint}" if move.checkpoint != move.stage else ""
    return f"{headline.title} {change} in this run{of_arm}, from {start} to {end}{where}.{_course(move)}"


def _effect(headline: Headline, move: Move) -> str:
    if move.seeds > 1:
        gap = f"{_gap(headline, move)} with {move.subject} than with {move.against}"
        return f"{headline.title} is {gap}, over {move.seeds} seeds."
    gap = f"{_gap(headline, move)} in this run of {move.subject} than in {move.against}"
    return f"{headline.title} is {gap}, at {move.checkpoint}.{_course(move)}"


def _course(move: Move) -> str:
    onset = f" It first shows at {move.onset}." if move.onset != move.checkpoint else ""
    reversal = f" It went the other way at {move.reversal}." if move.reversal else ""
    return onset + reversal + (" It no longer shows at the last valid checkpoint." if move.faded else "")


def _levels(move: Move) -> list[str]:
    return [number(level, like=max(abs(move.low), abs(move.high))) for level in (move.start, move.end)]


def _size(headline: Headline, move: Move) -> str:
    low, high = sorted(np.sign(move.value) * np.array([move.low, move.high]))
    return interval(abs(move.value), low, high, unit=UNITS.get(headline.metric, ""))


def _gap(headline: Headline, move: Move) -> str:
    return f"{_size(headline, move)} {'higher' if move.value > 0 else 'lower'}"


def _change(move: Move) -> str:
    return interval(move.value, move.low, move.high, signed=True)


def _power(moves: list[Move]) -> str:
    detectable = least_detectable(moves)
    return "identical on every item" if np.isnan(detectable) else f"detectable: {number(detectable)}"


def _steady(study: Study) -> Iterator[Finding]:
    """A sentence for each stage or kind of comparison, with the metrics that it left alone."""
    unmoved = defaultdict(list)
    for headline, moves in study.moves.items():
        groups = defaultdict(list)
        for move in moves:
            if move.kind == "drift":
                when = f"from {move.against}" if move.between_models else f"during {stage_title(move.stage)}"
                groups[f"No change {when} was found in"].append(move)
            elif move.kind == "setting":
                groups[f"No effect of {move.subject} against {move.against} was found in"].append(move)
            elif any(other.moved and other.stage == move.stage for other in moves):
                groups[f"No arm was found to differ from {move.against} in"].append(move)
        for opening, group in groups.items():
            if not any(move.moved or move.doubtful for move in group):
                unmoved[opening].append(f"{headline.title} ({_power(group)})")
    for opening, metrics in unmoved.items():
        yield Finding("steady", f"{opening}: {'; '.join(metrics)}.")


def _level(study: Study, headline: Headline) -> Iterator[Finding]:
    """With nothing to compare, the reading itself is the finding."""
    rows = headline.of(study.readings)
    for row in rows[rows.valid].drop_duplicates(["checkpoint", "value"]).tail(ONE_BY_ONE).itertuples():
        value = interval(row.value, row.low, row.high, unit=UNITS.get(headline.metric, ""))
        where = _places(study, rows[(rows.checkpoint == row.checkpoint) & (rows.value == row.value)])
        yield Finding("reading", f"{headline.title} is {value} at {where}.", _sentence(row.note))


def _invalid(study: Study) -> Iterator[Finding]:
    """A sentence for each set of an instrument's metrics that are invalid at the same checkpoints."""
    titles, reasons = defaultdict(list), {}
    for headline in study.headlines:
        readings = headline.of(study.readings)
        rows = readings[~readings.valid]
        if len(rows):
            where = "every checkpoint" if len(rows) == len(readings) > 1 else _places(study, rows)
            titles[headline.instrument, where].append(headline.title)
            note = rows.note.iloc[-1]
            whose = (
                f"At {_places(study, rows[rows.note == note])}: " if note and rows.note.nunique() > 1 else ""
            )
            reasons[headline.instrument, where] = whose + _sentence(note)
    for (instrument, where), names in titles.items():
        statement = f"{listed(names)} {'is' if len(names) == 1 else 'are'} invalid at {where}."
        yield Finding("invalid", statement, reasons[instrument, where])


def _places(study: Study, rows: pd.DataFrame) -> str:
    """The checkpoints of `rows`, with their runs unless that is all of them."""
    by_runs = defaultdict(list)
    for checkpoint, here in rows.groupby("checkpoint", sort=False):
        runs = listed(_runs(study, here)) if len(here) <= 2 else counted(len(here), "run")
        by_runs["" if len(here) == len(study.manifest.runs) else f" of {runs}"].append(checkpoint)
    return ", and at ".join(listed(names, most=4) + runs for runs, names in by_runs.items())


def _runs(study: Study, rows: pd.DataFrame) -> list[str]:
    return [study.run_name(arm, seed) for arm, seed in zip(rows.arm, rows.seed, strict=True)]


def _sentence(note: str) -> str:
    return note and f"{note[0].upper()}{note[1:].rstrip('.')}."
