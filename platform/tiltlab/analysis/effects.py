"""What holds over seeds: an arm's drift, its difference from the control, and each setting's effect."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from tiltlab.analysis.bands import ALPHA, SeedMean, holm
from tiltlab.analysis.drift import between, described, unseen_flips, without_templates
from tiltlab.analysis.verdicts import VERDICT, with_verdicts
from tiltlab.stats import Estimate
from tiltlab.store.manifest import Manifest
from tiltlab.store.tables import SERIES

CLAIM = ["kind", "of", "against", *SERIES]
MEAN = ["value", "low", "high", "seeds", "least", "most", "step"]
INNER = ["family", "collapsed", "margin", "start"]
EFFECT = [*CLAIM, *MEAN, *VERDICT]


def effects(readings: pd.DataFrame, changes: pd.DataFrame, manifest: Manifest) -> pd.DataFrame:
    """A row for each comparison and headline metric, at the last step where most seeds are valid.

    The seed is the replicate, so one seed gives no interval. Drifts are corrected as one family. So are the
    differences between arms, where the settings of a grid get half of the allowance.
    """
    changes = without_templates(changes[changes.headline])
    readings = described(readings, manifest.headlines)
    drift, arms = changes[changes.control == ""], changes[changes.control != ""]
    replicates = [
        drift.assign(kind="drift", of=drift.arm, against=drift.baseline, family="drift"),
        arms.assign(kind="arm", of=arms.arm, against=arms.control, family="arms"),
        *_setting_changes(readings[readings.headline], manifest),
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
        for of, against, leads in _comparisons(key, list(dict.fromkeys(values.values()))):
            pairs = between(
                rows[rows.level.isin(of)], rows[rows.level.isin(against)], manifest, alike=["rest"]
            )
            yield pairs.assign(
                kind="setting",
                of=pairs.level.map(of),
                against=pairs.level_other.map(against),
                family="settings" if leads else "arms",
            )


def _comparisons(key: str, values: list[str]) -> Iterator[tuple[dict[str, str], dict[str, str], bool]]:
    """Two sides, each value → its name, and whether the findings draw on them.

    Each value is held against the first. Many numbers are told once, as their upper half against the lower.
    """
    first, *others = values
    numbers = pd.to_numeric(pd.Series(values, values), errors="coerce").sort_values()
    halved = len(values) >= 4 and bool(numbers.notna().all())
    if halved:
        lower, upper = numbers.index[: len(values) // 2], numbers.index[len(values) // 2 :]
        yield dict.fromkeys(upper, f"{key}≥{upper[0]}"), dict.fromkeys(lower, f"{key}≤{lower[-1]}"), True
    yield {value: f"{key}={value}" for value in others}, {first: f"{key}={first}"}, not halved


def _over_seeds(replicates: pd.DataFrame) -> pd.DataFrame:
    columns = [
        "seed",
        "arm",
        "control",
        "step",
        "valid",
        "collapsed",
        "samples",
        "clusters",
        "margin",
        "baseline_value",
        "span",
    ]
    table = {name: replicates[name].to_numpy() for name in (*columns, "family")} | {
        "flips": unseen_flips(replicates)
    }
    found = [
        (claim, *_mean({name: values[at] for name, values in table.items()}))
        for claim, at in replicates.groupby(CLAIM, sort=False).indices.items()
    ]
    rows = pd.DataFrame(
        [dict(zip(CLAIM, claim, strict=True)) | row for claim, row, _ in found],
        columns=[*CLAIM, *MEAN, *INNER],
    )
    means = pd.Series([mean for *_, mean in found], dtype=object)
    rows[["p", "detectable", "needed"]] = np.nan
    for family, own in means.dropna().groupby(rows.family):
        shares = 2 if family != "drift" and (rows.family == "settings").any() else 1
        alpha = ALPHA / shares / len(own)
        rows.loc[own.index, "p"] = np.minimum(shares * holm([mean.p() for mean in own]), 1)
        rows.loc[own.index, "detectable"] = [mean.detectable(alpha) for mean in own]
        rows.loc[own.index, "needed"] = [
            mean.seeds_needed(rows.margin[at], alpha) for at, mean in own.items()
        ]
    return with_verdicts(rows)


def _mean(pairs: dict[str, np.ndarray]) -> tuple[dict[str, Any], SeedMean | None]:
    """Of one claim's pairs of runs. Each seed's own last valid step would mix early readings with late ones."""
    valid, seed = pairs["valid"].astype(bool), pairs["seed"]
    # Runs of unequal length are held against each other at their ends, whichever step that is.
    curves = list(zip(seed, pairs["arm"], pairs["control"], strict=True))
    ends = list({curve: row for row, curve in enumerate(curves)}.values())
    moments = [np.flatnonzero(valid & (pairs["step"] == step)) for step in np.unique(pairs["step"])]
    alike = len({(*curves[row][1:], pairs["step"][row]) for row in ends}) == len(
        {curve[1:] for curve in curves}
    )
    at = np.array(ends) if alike and valid[ends].all() else max(reversed(moments), key=len)
    row = {
        "family": pairs["family"][0],
        "collapsed": pairs["collapsed"][ends].any(),
        "seeds": len(set(seed[at])),
    }
    if not len(at):
        return row | {"margin": pairs["margin"][0]}, None
    by_seed = [at[seed[at] == one] for one in np.unique(seed[at])]
    estimates = [Estimate(pairs["samples"][own].mean(), pairs["clusters"][own].min()) for own in by_seed]
    values, mean = (
        [estimate.value for estimate in estimates],
        SeedMean(estimates) if len(estimates) > 1 else None,
    )
    value, half = np.mean(values), np.hypot(mean.half_width(), pairs["flips"][at].max()) if mean else np.nan
    row |= {
        "value": value,
        "low": np.maximum(value - half, -pairs["span"][0]),
        "high": np.minimum(value + half, pairs["span"][0]),
        "least": min(values),
        "most": max(values),
    }
    return row | {
        "step": pairs["step"][at].max(),
        "margin": pairs["margin"][at].mean(),
        "start": pairs["baseline_value"][at].mean(),
    }, mean
