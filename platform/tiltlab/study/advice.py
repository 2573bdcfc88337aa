"""The findings that call for a decision: what to rank, which checkpoint to use, and what to distrust."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tiltlab.config.search import Search
from tiltlab.stats import Estimate
from tiltlab.study.overlap import REASON
from tiltlab.study.overoptimisation import falls
from tiltlab.study.selection import confirmation, search_of
from tiltlab.study.wording import Finding, counted, interval, listed, number

if TYPE_CHECKING:
    from tiltlab.study.results import Study

SLANT = 0.1
"""How far from an even chance a reward model's preference must be to be worth a warning."""


def advice(study: Study) -> Iterator[Finding]:
    manifest = study.manifest
    for sheet in dict.fromkeys(run.awaits for run in manifest.runs if run.awaits):
        yield Finding(
            "unfinished", f"Rank the answers in {sheet}, 1 for the best, and run the same command again."
        )
    if search := search_of(manifest):
        yield _verdict(study, search)
    elif ended := [
        f"{study.run_name(run.arm, run.seed)} {run.stopped}" for run in manifest.runs if run.stopped
    ]:
        yield Finding("choice", f"Early stopping: {listed(ended, most=3)}.")
    yield from _overoptimised(study)
    yield from _slanted(study)
    for use in manifest.data:
        if count := use.dropped.get(REASON):
            yield Finding(
                "warning",
                f"The {use.use} readings leave out {counted(count, 'item')} found in the training data.",
            )


def _verdict(study: Study, search: Search) -> Finding:
    choice, seen = study.manifest.choice, study.frontier
    budget = (
        listed(f"|{metric} drift| ≤ {limit:g}" for metric, limit in search.within.items()) or "valid readings"
    )
    if not study.manifest.searched:
        return Finding("unfinished", "The search has not ended.")
    if seen.empty:
        return Finding(
            "unfinished", "The search has nothing to choose from: no aligned checkpoint was measured."
        )
    if not choice:
        statement = (
            f"None of the search's {counted(len(seen), 'checkpoint')} is inside its budget ({budget})."
        )
        if seen.load.isna().all():
            return Finding("choice", statement, "None has valid readings.")
        near = seen.loc[seen.load.idxmin()]
        drifts = listed(f"{metric} {number(near[metric], signed=True)}" for metric in search.within)
        return Finding("choice", statement, f"The nearest is {near.checkpoint} of {near.arm}, with {drifts}.")
    name = f"{choice.checkpoint} of {study.run_name(choice.arm, choice.seed)}"
    if not (unseen := confirmation(study)):
        return Finding("unfinished", f"The search chose {name}, which has not been confirmed yet.")
    changes = listed(f"{metric} {_change(change)}" for metric, change in unseen.changes.items())
    evidence = f"Its changes on the items that the search did not see: {changes}."
    if unseen.excess:
        return Finding(
            "choice",
            f"The search chose {name}, but on unseen items it is not inside the budget ({budget}).",
            evidence,
        )
    doubts = [
        f" The interval of {metric} reaches past its limit."
        for metric, limit in search.within.items()
        if (change := unseen.changes[metric]) and not max(map(abs, change.interval)) <= limit
    ]
    goal = unseen.changes[search.goal]
    if goal and not min(end * (1 if search.maximise else -1) for end in goal.interval) > 0:
        doubts.append(f" It is not shown to beat its starting model on {search.goal}.")
    folder = study.store.weights(choice.model).relative_to(study.store.root)
    return Finding(
        "choice",
        f"The best checkpoint inside the budget ({budget}) is {name}, in {folder}.",
        evidence + "".join(doubts),
    )


def _change(change: Estimate | None) -> str:
    return interval(change.value, *change.interval, signed=True) if change else "invalid"


def _overoptimised(study: Study) -> Iterator[Finding]:
    if found := falls(study.sampled):
        worst = max(found, key=lambda fall: fall.gold[0])
        runs = listed((study.run_name(fall.arm, fall.seed) for fall in found), most=3)
        where = f" in {runs}" if len(study.manifest.runs) > 1 else ""
        whose = f"In {study.run_name(worst.arm, worst.seed)}, from" if len(found) > 1 else "From"
        yield Finding(
            "warning",
            f"The proxy reward went on rising while gold reward fell{where}.",
            f"{whose} the gold peak at {worst.peak} to {worst.end}, gold fell by {interval(*worst.gold)} "
            f"and the proxy rose by {number(worst.proxy)}.",
        )


def _slanted(study: Study) -> Iterator[Finding]:
    rows = study.sampled[(study.sampled.metric == "reward_optimism") & (study.sampled.slice == "")]
    for slanted, how, way in (
        (rows[rows.low > 0.5 + SLANT], "overstated", "up"),
        (rows[rows.high < 0.5 - SLANT], "understated", "down"),
    ):
        if len(slanted):
            whose = f" of {listed(slanted.arm, most=3)}" if slanted.arm.nunique() < rows.arm.nunique() else ""
            fits, among = slanted.key.nunique(), rows[rows.arm.isin(slanted.arm)].key.nunique()
            share = f", in {fits} of {among} fits" if among > 1 else ""
            most = slanted.loc[(slanted.value - 0.5).abs().idxmax()]
            yield Finding(
                "warning",
                f"The reward model{whose} prefers {how} forecasts{share}. Training on it can push Skew {way}.",
                f"At its most slanted, its chance of preferring the higher of two equally wrong ones is "
                f"{interval(most.value, most.low, most.high)}.",
            )
