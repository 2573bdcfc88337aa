"""Which checkpoint is the best inside the budget, or why none is."""

import shlex
from collections.abc import Iterator

import numpy as np
import pandas as pd

from tiltlab.analysis.budget import CHECKPOINT, spent
from tiltlab.analysis.results import Results
from tiltlab.config.search import Search
from tiltlab.instruments import instruments_of
from tiltlab.lm.identity import is_endpoint
from tiltlab.search.candidates import candidates, search_of
from tiltlab.wording import Finding, counted, interval, listed, number


def choice(results: Results, frontier: pd.DataFrame) -> Iterator[Finding]:
    if search := search_of(results.manifest):
        yield _searched(results, search, frontier)
    elif (budget := results.manifest.config.get("budget")) and (results.sampled.step > 0).any():
        yield _within_budget(results, budget)


def without_budget(results: Results) -> Iterator[Finding]:
    """How to get a choice. It is about the settings, so it is on the page but not among the study's findings."""
    config, aligned = results.manifest.config, results.course.query("step > 0 and stage != 'reward'")
    if (
        config.get("budget")
        or config.get("search")
        or aligned.empty
        or not (results.in_sequence and results.headlines)
    ):
        return
    example, last = results.headlines[0], aligned[aligned.arm == aligned.arm.iloc[0]].iloc[-1]
    limit = f", such as budget: {{{example.metric}: {example.about.margin or 1:g}}},"
    command = _export(results, last.arm, last.seed, last.checkpoint)
    how = f" Any checkpoint can be exported, as below.{_deleted(results)}" * bool(command)
    yield Finding(
        "choice",
        "No checkpoint is named best, because the study sets no budget.",
        f"Add one{limit} and run the study again.{how}",
        command,
    )


def _deleted(results: Results) -> str:
    keep = results.manifest.config.get("resources", {}).get("keep", "all")
    return f" With resources.keep={keep}, its weights may have been deleted." * (keep != "all")


def _export(results: Results, arm: str, seed: int, checkpoint: str) -> str:
    """Empty for a model that has no files."""
    runs = results.manifest.runs
    [run] = [one for one in runs if (one.arm, one.seed) == (arm, seed)]
    if any(at.name == checkpoint and is_endpoint(at.source or "") for at in run.checkpoints):
        return ""
    words = ["tiltlab", "export", "DIR", checkpoint]
    words += ["--arm", arm] * any(one.arm != arm for one in runs)
    words += ["--seed", str(seed)] * any(one.seed != seed for one in runs)
    return shlex.join([*words, "--to", "exported"])


def _within_budget(results: Results, within: dict) -> Finding:
    """The best has most gold reward. Without one, it is the furthest trained, and then the one with least drift."""
    search, headlines = Search(maximise=next(iter(within)), within=within), results.manifest.headlines
    seen = candidates(results.sampled, search, headlines)
    if (inside := seen[seen.load <= 1]).empty:
        return _none_inside(results, search, seen, "the")
    inside = inside.sort_values("load", kind="stable").merge(
        results.course[[*CHECKPOINT, "step"]].drop_duplicates()
    )
    best, why = inside.iloc[0], "takes least of the budget"
    if results.in_sequence:
        best, why = (
            inside.loc[inside.step.idxmax()],
            "is trained furthest, and no other as far takes less of the budget",
        )
    golds = {kind.gold_metric for kind in instruments_of(results.manifest).values()}
    for gold in [one for one in results.headlines if one.metric in golds][:1]:
        gains = (
            inside[CHECKPOINT]
            .merge(candidates(results.sampled, Search(maximise=gold.metric), headlines))
            .gain
        )
        if np.isfinite(gains).all():
            best, why = inside.loc[gains.idxmax()], f"has the highest {gold.title}"
    among = f"Of the {len(inside)} that are shown to be inside, it {why}."
    return Finding(
        "choice",
        f"The best checkpoint inside the budget ({_limits(search)}) is {_name(results, best)}.",
        f"{among if len(inside) > 1 else 'No other is shown to be inside.'} "
        f"Its changes, on the items that chose it: {_changes(best, search.metrics)}.{_deleted(results)}",
        _export(results, best.arm, best.seed, best.checkpoint),
    )


def _none_inside(results: Results, search: Search, seen: pd.DataFrame, whose: str) -> Finding:
    among = f"{whose} {counted(len(seen), 'checkpoint')}"
    statement = f"None of {among} is shown to be inside its budget ({_limits(search)})."
    if not np.isfinite(seen.load).any():
        return Finding("choice", statement, "None has valid readings.")
    near = seen.loc[seen.load.idxmin()]
    return Finding(
        "choice",
        statement,
        f"The nearest is {_name(results, near)}, with {_changes(near, list(search.within))}. "
        "The whole band must be inside, also when counted from the run's first valid reading.",
    )


def _name(results: Results, row: pd.Series) -> str:
    return row.checkpoint + f" of {results.run_name(row.arm, row.seed)}" * (len(results.manifest.runs) > 1)


def _limits(search: Search) -> str:
    return listed(f"{metric} {limit}" for metric, limit in search.within.items()) or "valid readings"


def _changes(row: pd.Series, metrics: list[str]) -> str:
    return listed(f"{metric} {number(row[metric], signed=True)}" for metric in metrics)


def _searched(results: Results, search: Search, seen: pd.DataFrame) -> Finding:
    choice, budget = results.manifest.choice, _limits(search)
    if not results.manifest.searched:
        return Finding("unfinished", "The search has not ended.")
    if seen.empty:
        return Finding(
            "unfinished", "The search has nothing to choose from: no aligned checkpoint was measured."
        )
    if not choice:
        return _none_inside(results, search, seen, "the search's")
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
        f"The best checkpoint inside the budget ({budget}) is {name}.",
        f"{evidence} Its weights are in steps/{choice.model}/model.",
        _export(results, choice.arm, choice.seed, choice.checkpoint),
    )
