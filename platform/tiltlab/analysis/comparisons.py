"""Each comparison boiled down to one number and a verdict: what the findings and their tables are made of."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd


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
    margin: float
    verdict: str
    """Of `value`, which is from before any collapse. With several seeds it is of their mean."""
    seeds: int
    needed: float
    """About how many seeds, or with one seed how many items, would settle an unclear one."""
    start: float
    """The reading that `value` is a change from."""
    stage: str = ""
    checkpoint: str = ""
    """Where the value was read."""
    onset: str = ""
    rose: int = 0
    fell: int = 0
    """How many of the runs did."""
    reversal: str = ""
    """The checkpoint of its largest change the other way, if it made one."""
    faded: bool = False
    """It had moved, but no longer differed at the last valid checkpoint."""
    collapses: tuple[Any, ...] = ()
    """For each run that ends collapsed, the row from which it stays so."""

    @property
    def moved(self) -> bool:
        return self.verdict == "moved"

    @property
    def is_drift(self) -> bool:
        """Along a run or a list of models, and not the effect of a chat template."""
        return self.kind == "drift" and self.stage != "template"

    @property
    def between_models(self) -> bool:
        return self.kind == "drift" and self.subject == self.checkpoint

    @property
    def noun(self) -> str:
        """What its subject is."""
        return "model" if self.between_models else "setting" if self.kind == "setting" else "arm"

    @property
    def end(self) -> float:
        return self.start + self.value


def comparisons(
    changes: pd.DataFrame, effects: pd.DataFrame, one_arm: bool, in_sequence: bool
) -> list[Comparison]:
    """Of one metric: settings, then arms, then drift by stage with the latest stage first."""
    means = {(row.kind, row.of, row.against): row for row in effects[effects.seeds > 1].itertuples()}
    found = [
        Comparison(*claim, **_over_seeds(row)) for claim, row in means.items() if row.family == "settings"
    ]
    in_grid = bool(found)
    for claim, rows in _curves(changes, one_arm, listed=not in_sequence):
        one, mean = _summed_up(claim, rows), means.get((claim[0], rows[0].arm, claim[2]))
        if mean is None or one.stage == "template":
            found.append(one)
        elif one.kind == "drift" or not in_grid:
            checkpoint = next(row.checkpoint for row in rows if row.step == mean.step)
            found.append(replace(one, **_over_seeds(mean), checkpoint=checkpoint, faded=False, reversal=""))
    return found


def _over_seeds(mean: Any) -> dict[str, Any]:
    fields = {
        name: getattr(mean, name) for name in ("value", "low", "high", "margin", "seeds", "needed", "start")
    }
    return fields | {"verdict": mean.verdict if not mean.collapsed else "moved" if mean.moved else "unclear"}


def _curves(
    changes: pd.DataFrame, one_arm: bool, listed: bool
) -> Iterator[tuple[tuple[str, str, str], list[Any]]]:
    """A curve whose baseline is invalid can say nothing, and is left out."""
    groups, changes = defaultdict(list), changes[changes.p.notna() | changes.collapsed]
    for row in changes[changes.control != ""].itertuples():
        groups["arm", row.arm, row.control].append(row)
    drift = changes[changes.control == ""]
    for baseline in drift.baseline.unique()[::-1]:
        rows = drift[drift.baseline == baseline]
        own = rows.drop_duplicates(["seed", "checkpoint", "key"])
        shared = one_arm or (own.arm.nunique() == 1 < rows.arm.nunique() and not rows.step.any())
        for row in (own if shared else rows).itertuples():
            subject = row.checkpoint if listed or row.stage == "template" else "" if shared else row.arm
            groups["drift", subject, baseline].append(row)
    yield from groups.items()


def _summed_up(claim: tuple[str, str, str], rows: list[Any]) -> Comparison:
    """Quotes the last valid checkpoint, or the largest change if that has faded."""
    collapses: dict[int, Any] = {}
    for row in rows:
        collapses[row.seed] = (collapses.get(row.seed) or row) if row.collapsed else None
    valid = [row for row in rows if not row.collapsed]
    moved, last = [row for row in valid if row.verdict == "moved"], (valid or rows)[-1]
    faded = bool(moved) and last.verdict != "moved"
    by_size = sorted(moved, key=lambda row: abs(row.value))
    quoted = by_size[-1] if faded else last
    value, low, high = (quoted.value, quoted.low, quoted.high) if valid else (np.nan, np.nan, np.nan)
    peaks = {row.seed: row.value for row in by_size}.values()
    opposite = [row for row in by_size if row.value * quoted.value < 0]
    alike = [row for row in moved if row.value * quoted.value > 0 or len(collapses) > 1]
    return Comparison(
        *claim,
        value,
        low,
        high,
        quoted.margin,
        quoted.verdict if valid else "unclear",
        seeds=1,
        needed=_items_needed(quoted),
        start=quoted.baseline_value,
        stage=quoted.stage,
        checkpoint=quoted.checkpoint,
        onset=min(alike, key=lambda row: row.step).checkpoint if alike else "",
        rose=sum(peak > 0 for peak in peaks),
        fell=sum(peak < 0 for peak in peaks),
        reversal=opposite[-1].checkpoint if opposite else "",
        faded=faded,
        collapses=tuple(filter(None, collapses.values())),
    )


def _items_needed(row: Any) -> float:
    """For a change of this size to be inside the margin, or to be detectable, whichever takes fewer."""
    size, half = abs(row.value), (row.high - row.low) / 2
    ratios = [half / (row.margin - size)] if size < row.margin else []
    ratios += [row.detectable / size] if size and row.detectable > 0 else []
    return row.n * min(ratios, default=np.nan) ** 2
