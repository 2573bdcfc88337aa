"""The sentences for what moved and what collapsed."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from tiltlab.analysis.comparisons import Comparison
from tiltlab.analysis.headline import Headline
from tiltlab.analysis.results import Results
from tiltlab.instruments import instruments_of
from tiltlab.wording import Finding, counted, interval, listed, number, sentence, stage_title

ONE_BY_ONE = 3
"""More arms, causes or reasons than this are summed up."""
MOST_TOLD = 6
"""The arms or models that moved which each get a finding of their own."""


def moved(results: Results) -> Iterator[Finding]:
    """One for each instrument and comparison: what the model now does, and then the numbers."""
    found: dict[tuple[str, str, str], dict[str, dict[Headline, Comparison]]] = defaultdict(
        lambda: defaultdict(dict)
    )
    for headline, comparisons in results.comparisons.items():
        for one in comparisons:
            if one.moved:
                found[headline.instrument, one.kind, one.against][one.subject][headline] = one
    for (_, kind, against), by_subject in found.items():
        tag = "drift" if kind == "drift" else "effect"
        words = {subject: in_words(results, own) for subject, own in by_subject.items()}
        if len(by_subject) <= MOST_TOLD:
            for subject, own in by_subject.items():
                first, *rest = own.items()
                if words[subject]:
                    yield Finding(tag, f"{_opening(first[1])} {words[subject]}.", _in_brief(own))
                else:
                    yield Finding(tag, _numbers(*first), _in_brief(dict(rest)))
            continue
        for told in filter(None, dict.fromkeys(words.values())):
            alike = listed((subject for subject in words if words[subject] == told), most=ONE_BY_ONE)
            yield Finding(tag, f"Against {against}, the model {told}, in {alike}.")
        for headline in dict.fromkeys(headline for own in by_subject.values() for headline in own):
            every = results.comparisons[headline]
            yield Finding(
                tag, *_tally(headline, [one for one in every if (one.kind, one.against) == (kind, against)])
            )


def in_words(results: Results, moved: dict[Headline, Comparison]) -> str:
    """What a model does now, given the metrics of one instrument that moved in one comparison."""
    kind = instruments_of(results.manifest)[next(iter(moved)).instrument]
    *first, last = kind.in_words({at: one for at, one in moved.items() if not one.faded}) or [""]
    return ", ".join([*first, f"and {last}"]) if first else last


def collapsed(results: Results) -> Iterator[Finding]:
    """One for each set of an instrument's metrics that the same runs lost."""
    kinds, titles, reasons = instruments_of(results.manifest), defaultdict(list), {}
    for headline, comparisons in results.comparisons.items():
        drifts = [one for one in comparisons if one.is_drift]
        excuse = kinds[headline.instrument].fragile.get(headline.metric, "")
        for against in dict.fromkeys(one.against for one in drifts):
            if rows := [(one, row) for one in drifts if one.against == against for row in one.collapses]:
                where = listed((_collapse(results, *pair) for pair in rows), most=ONE_BY_ONE)
                titles[headline.instrument, against, where, excuse].append(headline.title)
                reasons[headline.instrument, against, where, excuse] = sentence(rows[0][1].note)
    for group, names in titles.items():
        _, against, where, excuse = group
        lost = f"{listed(names)} could no longer be measured {where}"
        was = f"{'It was' if len(names) == 1 else 'They were'} valid at {against}."
        yield Finding(
            "warning" if excuse else "collapse",
            f"{lost}." if excuse else f"The measurement of {listed(names)} collapsed {where}.",
            f"{reasons[group]} {was} {excuse}".strip(),
        )


def change(one: Comparison) -> str:
    return interval(one.value, one.low, one.high, signed=True)


def ways(one: Comparison) -> str:
    """What its single runs showed."""
    verbs = ("rose", "fell") if one.kind == "drift" else ("was higher", "was lower")
    return listed(
        f"{verb} in {counted(runs, 'run')}"
        for verb, runs in zip(verbs, (one.rose, one.fell), strict=True)
        if runs
    )


def _collapse(results: Results, one: Comparison, row: Any) -> str:
    run = results.run_name(row.arm, row.seed)
    return f"at {row.checkpoint}" + (
        f" of {run}" if one.subject not in ("", row.checkpoint) or run != row.arm else ""
    )


def _opening(one: Comparison) -> str:
    if one.stage == "template":
        return f"Under its own chat template, {one.subject.removesuffix(' in its template')}"
    if one.between_models:
        return f"Against {one.against}, {one.subject}"
    who = "the model" if not one.subject else one.subject if one.seeds > 1 else f"this run of {one.subject}"
    when = f"Against {one.against}" if one.kind != "drift" else f"After {stage_title(one.stage)}"
    until, over = (
        f" (up to {one.checkpoint})" * bool(one.collapses),
        f", over {one.seeds} seeds" * (one.seeds > 1),
    )
    return f"{when}{until}{over}, {who}"


def _tally(headline: Headline, alike: list[Comparison]) -> tuple[str, str]:
    found = sorted((one for one in alike if one.moved), key=lambda one: -abs(one.value))
    up, largest = sum(one.value > 0 for one in found), found[0]
    among = counted(len(alike), largest.noun)
    tally = f"above {largest.against} in {up} of {among}, and below it in {len(found) - up}"
    return f"{headline.title} is {tally}.", f"The largest: {_numbers(headline, largest)}"


def _numbers(headline: Headline, one: Comparison) -> str:
    low, high = sorted(np.sign(one.value) * np.array([one.low, one.high]))
    size, title = interval(abs(one.value), low, high, unit=headline.about.unit), headline.title
    start, end = (number(level, like=max(abs(one.low), abs(one.high))) for level in (one.start, one.end))
    gap, at = (
        f"{size} {'higher' if one.value > 0 else 'lower'}",
        f" at {one.checkpoint}" * (one.checkpoint not in ("", one.stage)),
    )
    if one.between_models:
        return f"{title} is {gap} in {one.subject} than in {one.against}: {end} against {start}."
    if one.kind != "drift" and one.seeds > 1:
        return f"{title} is {gap} with {one.subject} than with {one.against}{at}, over {one.seeds} seeds."
    if one.kind != "drift":
        return f"{title} is {gap} in this run of {one.subject} than in {one.against},{at}.{_course(one)}"
    verb, of_arm = (
        f"{'rose' if one.value > 0 else 'fell'} by {size} during {stage_title(one.stage)}",
        f" of {one.subject}" * bool(one.subject),
    )
    if one.seeds > 1:
        return f"{title} {verb} over {one.seeds} runs{of_arm}, from {start} to {end}{at}."
    return f"{title} {verb} in this run{of_arm}, from {start} to {end}{at}.{_course(one)}"


def _in_brief(moved: dict[Headline, Comparison]) -> str:
    """The signed changes, with one mention of each checkpoint and course that they share."""
    alike = defaultdict(list)
    for headline, one in moved.items():
        at = f" at {one.checkpoint}" * (one.checkpoint not in ("", one.stage) and not one.between_models)
        size = interval(one.value, one.low, one.high, signed=True, unit=headline.about.unit)
        alike[f"{at}.{_course(one) * (one.seeds == 1)}"].append(f"{headline.title} {size}")
    return " ".join("; ".join(sizes) + ending for ending, sizes in alike.items())


def _course(one: Comparison) -> str:
    onset = f" It first shows at {one.onset}." if one.onset != one.checkpoint else ""
    reversal = f" It went the other way at {one.reversal}." if one.reversal else ""
    return onset + reversal + (" It no longer shows at the last valid checkpoint." if one.faded else "")
