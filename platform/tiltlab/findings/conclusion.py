"""A study in two or three sentences, for someone who reads nothing else."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

from tiltlab.analysis.comparisons import Comparison
from tiltlab.analysis.headline import Headline
from tiltlab.analysis.results import Results
from tiltlab.findings.changes import ONE_BY_ONE, in_words
from tiltlab.wording import Finding, counted, listed, stage_title

MOST_SENTENCES = 3
NO_PAIR = "No change can be judged: there is no valid pair of readings to compare."
type Changes = dict[Headline, Comparison]


def conclusion(results: Results, findings: list[Finding]) -> list[str]:
    """What is missing or has collapsed, the main result, and then the checkpoint to use, the cause or the hold."""

    def said(*kinds: str) -> list[str]:
        return [found.statement for found in findings if found.kind in kinds]

    first = said("failed", "unfinished")[:1] + said("collapse")[:1]
    if results.manifest.config.get("until") and not any(
        at.round for run in results.manifest.runs for at in run.checkpoints
    ):
        return [*first, "The study stopped at its forecast, so nothing has been aligned yet."]
    last = said("choice")[:1] or said("cause")[:2] or said("hold")[:1]
    room = max(MOST_SENTENCES - len(first) - len(last), 1)
    if main := main_result(results):
        told = _told(results, main, room)
    elif any(_comparisons(results)):
        told = [] if said("collapse") else list(_unmoved(results, doubts=bool(said("doubt"))))
    else:
        told = [NO_PAIR] * bool(results.baseline and not first) + said("reading")[:2] + said("invalid")
    return [*first, *told[:room], *last][:MOST_SENTENCES] or [NO_PAIR]


def main_result(results: Results) -> dict[str, Changes]:
    """The lasting changes that one instrument found, by subject.

    A setting's effect comes before an arm's, and that before the last stage's drift and any earlier one.
    """
    moved = [
        (headline, one)
        for headline, one in _comparisons(results)
        if one.moved and not one.faded and not one.collapses and not _is_a_repair(results, one)
    ]

    def rank(pair: tuple[Headline, Comparison]) -> tuple[int, bool]:
        _, one = pair
        return ("setting", "arm", "drift").index(one.kind), one.is_drift and one.against != results.baseline

    found: dict[str, Changes] = defaultdict(dict)
    if moved:
        leading, lead = min(moved, key=rank)
        for headline, one in moved:
            if headline.instrument == leading.instrument and _alike(one, lead):
                found[one.subject][headline] = one
    return dict(found)


def _is_a_repair(results: Results, one: Comparison) -> bool:
    """An arm that checks an explanation, or holds what its control does not, has sentences of its own."""
    manifest = results.manifest
    checks = {name for asked in manifest.asked for name in asked.checks}
    free = {run.unheld for run in manifest.runs if run.arm == one.against and not run.hold}
    held = {run.arm for run in manifest.runs if run.hold and run.unheld in free}
    return one.subject in checks | held


def _comparisons(results: Results) -> Iterator[tuple[Headline, Comparison]]:
    for headline, comparisons in results.comparisons.items():
        yield from ((headline, one) for one in comparisons if one.is_drift or one.kind != "drift")


def _alike(one: Comparison, other: Comparison) -> bool:
    return (one.kind, one.against) == (other.kind, other.against)


def _told(results: Results, main: dict[str, Changes], room: int) -> list[str]:
    """A sentence for each of the first two sets of subjects that changed alike."""
    groups = defaultdict(list)
    for subject, own in main.items():
        groups[_does(results, own)].append(subject)
    leading, lead = next(iter(next(iter(main.values())).items()))
    peers = [one for one in results.comparisons[leading] if _alike(one, lead)]
    among = len({one.subject for _, one in _comparisons(results) if _alike(one, lead)})
    (does, subjects), *others = groups.items()
    sentences = [f"{_against(main, lead)}{_over(main)}, {_clause(lead, subjects, does, among)}."]
    for does, subjects in others[: room > 1]:
        clause = _clause(lead, subjects, does, among)
        clause = re.sub("^(the|each) ", lambda start: start[0].title(), clause)
        held = {one.subject for one in peers if one.verdict == "held" and not one.collapses}
        sentences.append(f"{clause}{_unlike(results, leading, lead) * held.issuperset(subjects)}.")
    if untold := sum(len(subjects) for _, subjects in others[room > 1 :]):
        sentences.append(f"There are other changes in {counted(untold, f'more {lead.noun}')}.")
    sentences += _others(results, leading.instrument, lead)
    if unclear := sum(one.verdict == "unclear" for one in peers if one.subject not in main):
        sentences.append(
            f"In {counted(unclear, f'more {lead.noun}')}, the evidence on {leading.title} is unclear."
        )
    return sentences[:room]


def _does(results: Results, own: Changes) -> str:
    headline, one = next(iter(own.items()))
    return in_words(results, own) or f"scores {'higher' if one.value > 0 else 'lower'} on {headline.title}"


def _against(main: dict[str, Changes], lead: Comparison) -> str:
    if lead.kind == "arm":
        return f"Compared with the {'first' if '=' in lead.against else lead.against} arm"
    if lead.kind == "drift" and not lead.between_models:
        stages = {one.stage for own in main.values() for one in own.values()}
        return f"After {stage_title(lead.stage) if len(stages) == 1 else 'training'}"
    return f"Compared with {lead.against}"


def _over(main: dict[str, Changes]) -> str:
    first, *others = (one for own in main.values() for one in own.values())
    if first.between_models or any(one.seeds != first.seeds for one in others):
        return ""
    return ", on one seed" if first.seeds == 1 else f", over {first.seeds} seeds"


def _clause(lead: Comparison, subjects: list[str], does: str, among: int) -> str:
    """A sweep names its arms by their settings, which do not read as words."""
    first, *others = subjects
    if lead.kind == "setting":
        return f"the model trained with {' or '.join(subjects)} {does}"
    if lead.between_models:
        return f"{f'each of {listed(subjects, ONE_BY_ONE)}' if others else first} {does}"
    if others or "=" in first:
        arms = counted(among, "other arm" if lead.kind == "arm" else "arm")
        where = (
            f"{len(subjects)} of the {arms}"
            if len(subjects) < among
            else "every " + "other " * (lead.kind == "arm") + "arm"
        )
        named = len(subjects) <= ONE_BY_ONE and not any("=" in subject for subject in subjects)
        return f"the model {does} in {f'the {listed(subjects)} arms' if named else where}"
    return f"the {f'{first} arm' if first else 'model'} {does}"


def _unlike(results: Results, leading: Headline, lead: Comparison) -> str:
    """For a subject in which the metric of the first sentence held."""
    verb, _, rest = _does(results, {leading: lead}).partition(" ")
    return f", but is not meaningfully {rest}" if verb == "is" else f", while {leading.title} held"


def _others(results: Results, instrument: str, lead: Comparison) -> Iterator[str]:
    """What the other instruments found in the same comparison."""
    others = [
        (at, one) for at, one in _comparisons(results) if at.instrument != instrument and _alike(one, lead)
    ]
    if titles := [at.title for at, one in others if one.moved]:
        yield f"There are also {'changes' if lead.kind == 'drift' else 'differences'} in {listed(titles, ONE_BY_ONE)}."


def _unmoved(results: Results, doubts: bool) -> Iterator[str]:
    verdicts: dict[str, list[str]] = defaultdict(list)
    for headline, one in _comparisons(results):
        verdicts[headline.title].append("unclear" if one.collapses and not one.moved else one.verdict)
    held = [title for title, own in verdicts.items() if set(own) == {"held"}]
    faded = [title for title, own in verdicts.items() if "moved" in own]
    unclear = [title for title in verdicts if title not in chain(held, faded)]
    if faded:
        yield f"{listed(faded, ONE_BY_ONE)} moved for a time, but no change is shown to last."
    elif verdicts:
        yield "Nothing that was measured is shown to have changed" + (
            " over the seeds, though single runs moved." if doubts else " by enough to matter."
        )
    if held:
        yield f"{listed(held, ONE_BY_ONE)} held: any change is too small to matter."
    if unclear:
        yield f"For {listed(unclear, ONE_BY_ONE)}, the evidence does not settle it either way."
