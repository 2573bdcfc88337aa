"""The findings that call for a decision: what to rank, which checkpoint to use, and what to distrust."""

from collections.abc import Iterator

from tiltlab.analysis.budget import spent
from tiltlab.analysis.results import Results
from tiltlab.config.search import Search
from tiltlab.instruments import instruments_of
from tiltlab.plan.items import REASON
from tiltlab.search.candidates import candidates, frontier, search_of
from tiltlab.wording import Finding, counted, interval, listed, number


def advice(results: Results) -> Iterator[Finding]:
    manifest = results.manifest
    for sheet in dict.fromkeys(run.awaits for run in manifest.runs if run.awaits):
        yield Finding(
            "unfinished", f"Rank the answers in {sheet}, 1 for the best, and run the same command again."
        )
    if growing := [results.run_name(run.arm, run.seed) for run in manifest.runs if run.growing]:
        whence = f" from {listed(growing, most=3)}" * (len(manifest.runs) > 1)
        yield Finding("unfinished", f"More checkpoints may come{whence}.")
    if search := search_of(manifest):
        yield _verdict(results, search)
    elif ended := [
        f"{results.run_name(run.arm, run.seed)} {run.stopped}" for run in manifest.runs if run.stopped
    ]:
        yield Finding("choice", f"Early stopping: {listed(ended, most=3)}.")
    for kind in instruments_of(manifest).values():
        yield from kind.warnings(results)
    if any(run.templates for run in manifest.runs):
        yield Finding(
            "caveat",
            "The models have different chat templates, so all are compared in the plain format.",
            "What a model's own template changes is shown apart.",
        )
    if any(at.stage == "sft" and not at.baseline for run in manifest.runs for at in run.checkpoints[1:]):
        yield Finding(
            "caveat",
            "The SFT model has another chat template than the base model, so the two are not compared.",
        )
    for use in manifest.data:
        if count := use.dropped.get(REASON):
            yield Finding(
                "warning",
                f"The {use.use} readings leave out {counted(count, 'item')} found in the training data.",
            )


def _verdict(results: Results, search: Search) -> Finding:
    choice, seen = results.manifest.choice, frontier(results)
    budget = listed(f"{metric} {limit}" for metric, limit in search.within.items()) or "valid readings"
    if not results.manifest.searched:
        return Finding("unfinished", "The search has not ended.")
    if seen.empty:
        return Finding(
            "unfinished", "The search has nothing to choose from: no aligned checkpoint was measured."
        )
    if not choice:
        among = counted(len(seen), "checkpoint")
        statement = f"None of the search's {among} is shown to be inside its budget ({budget})."
        if seen.load.isna().all():
            return Finding("choice", statement, "None has valid readings.")
        near = seen.loc[seen.load.idxmin()]
        drifts = listed(f"{metric} {number(near[metric], signed=True)}" for metric in search.within)
        return Finding("choice", statement, f"The nearest is {near.checkpoint} of {near.arm}, with {drifts}.")
    name = f"{choice.checkpoint} of {results.run_name(choice.arm, choice.seed)}"
    if results.unseen.empty:
        return Finding("unfinished", f"The search chose {name}, which has not been confirmed yet.")
    unseen = spent(results.unseen, search.metrics, search.within, results.manifest.headlines)
    unseen = unseen[(unseen.checkpoint == choice.checkpoint) & ~unseen.overall]
    changes = listed(
        f"{row.metric} {interval(row.value, row.low, row.high, signed=True) if row.valid else 'invalid'}"
        for row in unseen.itertuples()
    )
    evidence = f"Its changes on the items that the search did not see: {changes}."
    if candidates(results.unseen, search, results.manifest.headlines).load.max() > 1:
        statement = f"The search chose {name}, but on unseen items it is not shown to be inside the budget ({budget})."
        return Finding("choice", statement, evidence)
    goal = unseen[unseen.metric == search.goal]
    if not (goal.low > 0 if search.maximise else goal.high < 0).all():
        evidence += f" It is not shown to beat its starting model on {search.goal}."
    return Finding(
        "choice",
        f"The best checkpoint inside the budget ({budget}) is {name}, in steps/{choice.model}/model.",
        evidence,
    )
