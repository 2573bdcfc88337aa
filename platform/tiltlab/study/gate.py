"""The drift budget of a release pipeline."""

from collections.abc import Iterable, Mapping

from tiltlab.errors import InputError, suggest
from tiltlab.study.results import Study
from tiltlab.study.wording import interval


def check_budget(budget: Mapping[str, float], headline_metrics: Iterable[str]) -> None:
    """Refuses a budget on something that the study does not measure."""
    known = list(headline_metrics)
    for metric in budget:
        if metric not in known:
            raise InputError(f"budget: {metric!r} is not a headline metric here. {suggest(metric, known)}")


def breaches(study: Study, budget: Mapping[str, float]) -> list[str]:
    """Why the study is outside `budget` (headline metric → largest allowed |drift|). Empty if it passes.

    A run whose last checkpoint has no valid drift does not pass: a collapsed model must not slip through.
    """
    check_budget(budget, (metric for titles in study.manifest.headlines.values() for metric in titles))
    found = [
        f"The budget cannot be checked: {study.run_name(run.arm, run.seed)} awaits rankings."
        for run in study.manifest.runs
        if run.awaits and budget
    ]
    for metric, limit in budget.items():
        headlines = [headline for headline in study.headlines if headline.metric == metric]
        if not headlines:
            found.append(f"The budget on {metric} cannot be checked: nothing has measured it.")
        for headline in headlines:
            drift = headline.of(study.drift)
            for run in study.manifest.runs:
                rows = drift[(drift.arm == run.arm) & (drift.seed == run.seed)]
                name, end = study.run_name(run.arm, run.seed), run.checkpoints[-1].name
                over, last = rows[rows.valid & (rows.value.abs() > limit)], rows[rows.checkpoint == end]
                if len(over):
                    worst = over.loc[over.value.abs().idxmax()]
                    found.append(
                        f"{headline.title} is over its budget of {limit:g} in {name}: it changed by "
                        f"{interval(worst.value, worst.low, worst.high, signed=True)} "
                        f"from {worst.baseline} to {worst.checkpoint}."
                    )
                elif not last.valid.any():
                    why = (
                        f"its drift is invalid. {last.note.iloc[0]}"
                        if len(last)
                        else "it has no drift reading."
                    )
                    found.append(f"{headline.title} cannot be checked at {end} of {name}: {why}".strip())
    return found
