"""Each comparison boiled down to one number and a verdict: what the findings and their table are made of."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from tiltlab.analysis.bands import ALPHA


@dataclass(frozen=True)
class Comparison:
    """How one headline metric differs between a subject and what it is held `against`."""

    kind: str
    """`drift` from a baseline, an `arm` against the control, or a `setting` against its first value."""
    subject: str
    """An arm, a setting, or one of several models. Empty for a stage that all arms share."""
    against: str
    value: float
    low: float
    high: float
    seeds: int
    moved: bool
    """With several seeds, an arm or a setting has moved only if the seeds bear it out."""
    detectable: float
    start: float = np.nan
    """The reading that `value` is a change from."""
    stage: str = ""
    checkpoint: str = ""
    """Where the value was read. Empty for a mean over seeds."""
    onset: str = ""
    rose: int = 0
    fell: int = 0
    """How many of the runs did."""
    reversal: str = ""
    """The checkpoint of its largest change the other way, if it made one."""
    faded: bool = False
    """It had moved, but no longer differed at the last valid checkpoint."""

    @property
    def between_models(self) -> bool:
        return self.stage == "model" and bool(self.subject)

    @property
    def end(self) -> float:
        return self.start + self.value

    @property
    def doubtful(self) -> bool:
        """Some runs differ, or the interval leaves out 0, but it does not pass the test over seeds."""
        return not self.moved and bool(
            self.rose or self.fell or (self.kind == "setting" and self.low * self.high > 0)
        )


def least_detectable(comparisons: list[Comparison]) -> float:
    """The smallest change that all of `comparisons` could have shown; NaN if no item differed in any."""
    return float(np.fmax.reduce([one.detectable for one in comparisons], initial=np.nan))


def comparisons(
    drift: pd.DataFrame, contrasts: pd.DataFrame, effects: pd.DataFrame, one_arm: bool, in_sequence: bool
) -> list[Comparison]:
    """Of one metric: settings, then arms, then drift by stage with the latest stage first."""
    means = {(row.kind, row.of, row.against): row for row in effects[effects.seeds > 1].itertuples()}
    found = [
        Comparison(*claim, row.value, row.low, row.high, row.seeds, row.p < ALPHA, row.detectable)
        for claim, row in means.items()
        if row.kind == "setting" and np.isfinite(row.p)
    ]
    for claim, rows in _curves(drift, contrasts, one_arm, listed=not in_sequence):
        one = _summed_up(claim, rows)
        mean = means.get((one.kind, rows[0].arm, one.against))
        if mean is None:
            found.append(one)
        elif one.kind == "drift":
            found.append(replace(one, value=mean.value, low=mean.low, high=mean.high, checkpoint=""))
        elif not (effects.kind == "setting").any():
            over_seeds = {name: getattr(mean, name) for name in ("value", "low", "high", "detectable")}
            found.append(replace(one, **over_seeds, checkpoint="", moved=mean.p < ALPHA))
    return found


def _curves(
    drift: pd.DataFrame, contrasts: pd.DataFrame, one_arm: bool, listed: bool
) -> Iterator[tuple[tuple[str, str, str], list[Any]]]:
    groups = defaultdict(list)
    for row in contrasts.dropna(subset="p").itertuples():
        groups["arm", row.arm, row.control].append(row)
    drift = drift.dropna(subset="p")
    for baseline in drift.baseline.unique()[::-1]:
        rows = drift[drift.baseline == baseline]
        own = rows.drop_duplicates(["seed", "checkpoint", "value"])
        one_sft = rows.arm.nunique() > 1 and own.arm.nunique() == 1 and not rows.step.any()
        shared = one_sft or one_arm or (rows.stage == "model").all()
        for row in (own if shared else rows).itertuples():
            subject = row.checkpoint if listed else "" if shared else row.arm
            groups["drift", subject, baseline].append(row)
    yield from groups.items()


def _summed_up(claim: tuple[str, str, str], rows: list[Any]) -> Comparison:
    """Quotes the last valid checkpoint, or the largest change if that has faded."""
    moved = [row for row in rows if row.moved]
    faded = bool(moved) and not rows[-1].moved
    by_size = sorted(moved, key=lambda row: abs(row.value))
    quoted = by_size[-1] if faded else rows[-1]
    starts = {row.seed: row.baseline_value for row in rows}
    peaks = {row.seed: row.value for row in by_size}.values()
    opposite = [row for row in by_size if row.value * quoted.value < 0 and len(starts) == 1]
    alike = [row for row in moved if row.value * quoted.value > 0 or len(starts) > 1]
    return Comparison(
        *claim,
        quoted.value,
        quoted.low,
        quoted.high,
        seeds=len(starts),
        moved=bool(moved),
        detectable=least_detectable(rows),
        start=quoted.baseline_value if len(starts) == 1 else float(np.mean(list(starts.values()))),
        stage=quoted.stage,
        checkpoint=quoted.checkpoint,
        onset=min(alike, key=lambda row: row.step).checkpoint if moved else "",
        rose=sum(peak > 0 for peak in peaks),
        fell=sum(peak < 0 for peak in peaks),
        reversal=opposite[-1].checkpoint if opposite else "",
        faded=faded,
    )
