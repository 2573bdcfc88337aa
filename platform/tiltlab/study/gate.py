"""The drift budget of a release pipeline."""

from collections.abc import Mapping

from tiltlab.analysis.budget import check_metrics, spent
from tiltlab.study.results import Study
from tiltlab.wording import interval


def breaches(study: Study, budget: Mapping[str, float]) -> list[str]:
    """Why the study is outside `budget` (headline metric → largest allowed |drift|). Empty if it passes.

    A run whose last checkpoint has no valid drift does not pass: a collapsed model must not slip through.
    """
    check_metrics("budget", budget, study.manifest.metrics)
    changes = spent(study.sampled, budget, budget, budget)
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
            drift = headline.of(changes)
            for run in study.manifest.runs:
                rows = drift[(drift.arm == run.arm) & (drift.seed == run.seed)]
                name, end = study.run_name(run.arm, run.seed), run.checkpoints[-1].name
                over, last = rows[rows.valid & (rows.load > 1)], rows[rows.checkpoint == end]
                if len(over):
                    worst = over.loc[over.load.idxmax()]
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
