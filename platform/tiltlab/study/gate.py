"""The drift budget of a release pipeline."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from tiltlab.analysis.budget import check_metrics, spent
from tiltlab.config.budget import Limit
from tiltlab.config.loading import validated
from tiltlab.study.results import Study
from tiltlab.wording import interval


def breaches(study: Study, budget: Mapping[str, Any]) -> list[str]:
    """Why the study is not shown to be inside `budget`, which is as in its settings. Empty if it passes."""
    manifest = study.manifest
    check_metrics("budget", budget, manifest.headlines)
    limits = {metric: validated(Limit, given, Path(), ("budget", metric)) for metric, given in budget.items()}
    if not limits:
        return []
    changes = spent(study.sampled, limits, limits, manifest.headlines)
    names = [(run, study.run_name(run.arm, run.seed)) for run in manifest.runs]
    found = [f"The budget cannot be checked: {name} awaits rankings." for run, name in names if run.awaits]
    found += [f"The budget cannot be checked: {name} has not ended." for run, name in names if run.growing]
    for metric, limit in limits.items():
        headlines = [headline for headline in study.headlines if headline.metric == metric]
        if not headlines:
            found.append(f"The budget on {metric} cannot be checked: nothing has measured it.")
        for headline in [one for one in headlines if not one.slice] or headlines:
            own = headline.of(changes)
            for run, name in names:
                rows = own[(own.arm == run.arm) & (own.seed == run.seed)]
                found += (
                    f"{headline.title} {how}" for how in _breach(rows, limit, name, run.checkpoints[-1].name)
                )
    return found


def _breach(rows: pd.DataFrame, limit: Limit, run: str, end: str) -> Iterator[str]:
    """The estimate must be inside at every checkpoint, and the whole band at the `end`."""

    def worst(among: pd.DataFrame, column: str) -> str:
        row = among.loc[among[column].idxmax()]
        change = interval(row.value, row.low, row.high, signed=True)
        return f"it changed by {change} from {row.baseline} to {row.checkpoint}."

    over, last = rows[rows.valid & (rows.estimate > 1)], rows[rows.checkpoint == end]
    if len(over):
        yield f"is over its budget of {limit} in {run}: {worst(over, 'estimate')}"
    elif last.empty or not last.valid.all():
        why = f"its drift is invalid. {last.note.max()}" if len(last) else "it has no drift reading."
        yield f"cannot be checked at {end} of {run}: {why}".strip()
    elif (last.load > 1).any():
        yield f"is not shown to be inside its budget of {limit} in {run}: {worst(last, 'load')} Add items."
