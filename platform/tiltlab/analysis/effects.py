"""What holds over seeds: an arm's drift, its difference from the control, and each setting's effect."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd

from tiltlab.analysis.bands import ALPHA, SeedMean, holm
from tiltlab.analysis.drift import VERDICT, between, is_headline
from tiltlab.stats import Estimate
from tiltlab.store.manifest import Manifest
from tiltlab.store.tables import RUN, SERIES

CLAIM = ["kind", "of", "against", *SERIES]


def effects(readings: pd.DataFrame, changes: pd.DataFrame, manifest: Manifest) -> pd.DataFrame:
    """A row for each comparison and headline metric. A seed contributes its last valid checkpoint.

    The seed is the replicate, so one seed gives no interval. Seeds are few and can bear few claims: only a
    difference that some pair of runs shows is tested. In a grid the settings are, and otherwise the arms.
    """
    changes = changes[changes.headline & changes.valid]
    last = changes.assign(seen=changes.groupby([*RUN, *SERIES, "control"]).p.transform("min") < ALPHA)
    drift = last[last.control == ""].drop_duplicates([*RUN, *SERIES, "baseline"], keep="last")
    arms = last[last.control != ""].drop_duplicates([*RUN, *SERIES], keep="last")
    differing = pd.MultiIndex.from_frame(arms[arms.seen][SERIES])
    settings = [
        rows.assign(tested=rows.tested & pd.MultiIndex.from_frame(rows[SERIES]).isin(differing))
        for rows in _setting_changes(readings[is_headline(readings, manifest)], manifest)
    ]
    replicates = [
        drift.assign(kind="drift", of=drift.arm, against=drift.baseline, tested=False),
        arms.assign(kind="arm", of=arms.arm, against=arms.control, tested=arms.seen & (not settings)),
        *settings,
    ]
    return _over_seeds(pd.concat(replicates, ignore_index=True))


def swept(manifest: Manifest) -> dict[str, dict[str, str]]:
    """Each setting that differs between arms → arm → its value as text."""
    arms = {run.arm: run.settings for run in manifest.runs}
    keys = dict.fromkeys(key for settings in arms.values() for key in settings)
    levels = {key: {arm: str(settings.get(key, "default")) for arm, settings in arms.items()} for key in keys}
    return {key: values for key, values in levels.items() if len(set(values.values())) > 1}


def _is_grid(levels: dict[str, dict[str, str]]) -> bool:
    """Whether the arms are every combination of two or more settings, once each."""
    points = list(zip(*(values.values() for values in levels.values()), strict=True))
    combinations = math.prod(len(set(values.values())) for values in levels.values())
    return len(levels) > 1 and len(points) == len(set(points)) == combinations


def _setting_changes(readings: pd.DataFrame, manifest: Manifest) -> Iterator[pd.DataFrame]:
    """The changes between runs that differ in one setting alone."""
    levels = swept(manifest)
    if not _is_grid(levels):
        return
    for key, values in levels.items():
        rest = {arm: repr([levels[other][arm] for other in levels if other != key]) for arm in values}
        rows = readings.assign(level=readings.arm.map(values), rest=readings.arm.map(rest))
        for of, against, tested in _comparisons(key, list(dict.fromkeys(values.values()))):
            pairs = between(
                rows[rows.level.isin(of)], rows[rows.level.isin(against)], manifest, alike=["rest"]
            )
            pairs = pairs[pairs.valid].drop_duplicates([*RUN, *SERIES, "control"], keep="last")
            yield pairs.assign(
                kind="setting", of=pairs.level.map(of), against=pairs.level_other.map(against), tested=tested
            )


def _comparisons(key: str, values: list[str]) -> Iterator[tuple[dict[str, str], dict[str, str], bool]]:
    """Two sides, each value → its name, and whether to test them.

    Each value is held against the first. Many numbers are tested once, as their upper half against the lower.
    """
    first, *others = values
    numbers = pd.to_numeric(pd.Series(values, values), errors="coerce").sort_values()
    halved = len(values) >= 4 and bool(numbers.notna().all())
    if halved:
        lower, upper = numbers.index[: len(values) // 2], numbers.index[len(values) // 2 :]
        yield dict.fromkeys(upper, f"{key}≥{upper[0]}"), dict.fromkeys(lower, f"{key}≤{lower[-1]}"), True
    yield {value: f"{key}={value}" for value in others}, {first: f"{key}={first}"}, not halved


def _over_seeds(replicates: pd.DataFrame) -> pd.DataFrame:
    seed, samples, clusters, tested = (
        replicates[name].to_numpy() for name in ("seed", "samples", "clusters", "tested")
    )
    rows: list[tuple] = []
    means, claims = {}, []
    for claim, at in replicates.groupby(CLAIM, sort=False).indices.items():
        by_seed = [at[seed[at] == one] for one in np.unique(seed[at])]
        estimates = [Estimate(samples[pairs].mean(), clusters[pairs].min()) for pairs in by_seed]
        low = high = np.nan
        values = [estimate.value for estimate in estimates]
        if len(estimates) > 1:
            mean = means[len(rows)] = SeedMean(estimates)
            low, high = mean.value - mean.margin(), mean.value + mean.margin()
            if tested[at].any():
                claims.append(len(rows))
        rows.append((*claim, np.mean(values), low, high, len(values), min(values), max(values)))

    table = pd.DataFrame(rows, columns=[*CLAIM, "value", "low", "high", "seeds", "least", "most"])
    p = pd.Series(holm([means[row].p() for row in claims]), claims, dtype=float).reindex(table.index)
    detectable = pd.Series(
        {row: mean.detectable(ALPHA / max(len(claims), 1)) for row, mean in means.items()}, dtype=float
    )
    verdict = p, (p < ALPHA).astype("boolean").mask(p.isna()), detectable.reindex(table.index)
    return table.assign(**dict(zip(VERDICT, verdict, strict=True)))
