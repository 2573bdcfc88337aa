"""Paired changes: each checkpoint against its baseline, and each arm against the control under one seed."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from tiltlab.analysis.bands import ALPHA, Curve, holm
from tiltlab.analysis.verdicts import SMALL_EFFECT, with_verdicts
from tiltlab.metric import Headlines
from tiltlab.stats import Estimate
from tiltlab.store.manifest import Manifest
from tiltlab.store.tables import RUN, SERIES

ROUNDING = 1e-9
"""Changes this small are floating-point residue, however consistent they are."""


def changes(readings: pd.DataFrame, manifest: Manifest) -> pd.DataFrame:
    """Every paired change in `readings` (which have their `samples`), with its band and verdict.

    `control` is empty on drift rows, and names the other arm on contrasts.
    """
    readings = described(readings, manifest.headlines)
    drift = from_baseline(readings[readings.headline | _stands_alone(readings)], readings)
    control = manifest.runs[0].arm
    headlines = without_templates(readings[readings.headline])
    contrasts = between(headlines[headlines.arm != control], headlines[headlines.arm == control], manifest)
    return _judged(pd.concat([drift, contrasts], ignore_index=True))


def without_templates(rows: pd.DataFrame) -> pd.DataFrame:
    """A model that is measured again in its own chat template is no step of its run."""
    return rows[rows.stage != "template"]


def from_baseline(readings: pd.DataFrame, among: pd.DataFrame) -> pd.DataFrame:
    """Each of `readings` minus the one that its `baseline` names."""
    on = [*RUN, *SERIES]
    pairs = readings.merge(
        among, left_on=[*on, "baseline"], right_on=[*on, "checkpoint"], suffixes=("", "_other")
    )
    return _subtracted(pairs, "The baseline").assign(control="")


def described(readings: pd.DataFrame, headlines: Headlines) -> pd.DataFrame:
    """With what each one's `Metric` says, the `spread` between its items, and a `digest` of its measurement."""
    found = map(
        lambda instrument, name: headlines.get(instrument, {}).get(name),
        readings.instrument,
        readings.metric,
        strict=True,
    )
    about = [
        one if one and (one.sliced or not part) else None
        for one, part in zip(found, readings.slice, strict=True)
    ]
    errors = [
        Estimate(samples, clusters).standard_error if one and one.margin is None else np.nan
        for one, samples, clusters in zip(about, readings.samples, readings.clusters, strict=True)
    ]
    digests = pd.util.hash_pandas_object(readings.value.astype(float).round(6), index=False)
    return readings.assign(
        headline=np.array([one is not None for one in about], dtype=bool),
        margin=np.array([one and one.margin for one in about], dtype=float),
        jump=np.array([one.jump if one else 0 for one in about], dtype=float),
        span=np.array([(one and one.span) or np.inf for one in about], dtype=float),
        spread=errors * np.sqrt(readings.clusters.astype(float)),
        digest=digests.groupby([readings.arm, readings.seed, readings.checkpoint, readings.key]).transform(
            "sum"
        ),
    )


def _stands_alone(readings: pd.DataFrame) -> np.ndarray:
    """A metric that no first checkpoint has, such as a rotation, is a comparison already."""
    metrics = pd.MultiIndex.from_frame(readings[["instrument", "metric"]])
    return metrics.isin(metrics[readings.baseline.isna()])


def between(
    readings: pd.DataFrame, controls: pd.DataFrame, manifest: Manifest, alike: Sequence[str] = ()
) -> pd.DataFrame:
    """`readings` minus the `controls` with the same seed and `alike` columns, by step and at the end."""
    # An early end is no fair match.
    whole = (run for run in manifest.runs if not (run.stopped or run.awaits or run.growing))
    ends = [(run.arm, run.seed, run.checkpoints[-1].name) for run in whole]
    pairs = _with_moments(readings, ends).merge(
        _with_moments(controls, ends), on=["seed", "moment", *SERIES, *alike], suffixes=("", "_other")
    )
    pairs = pairs[pairs.key != pairs.key_other]
    pairs = pairs.drop_duplicates([*RUN, *SERIES, "checkpoint", "arm_other", "checkpoint_other"])
    return _subtracted(pairs.assign(control=pairs.arm_other), "The control")


def _with_moments(readings: pd.DataFrame, ends: list[tuple[str, int, str]]) -> pd.DataFrame:
    # Arms may differ in their method, so an alignment checkpoint is matched by its step and not its name.
    moment = [step or stage for step, stage in zip(readings.step, readings.stage, strict=True)]
    last = pd.MultiIndex.from_frame(readings[[*RUN, "checkpoint"]]).isin(ends)
    return pd.concat([readings.assign(moment=list(map(str, moment))), readings[last].assign(moment="end")])


def _subtracted(pairs: pd.DataFrame, other: str) -> pd.DataFrame:
    samples = [first - second for first, second in zip(pairs.samples, pairs.samples_other, strict=True)]
    samples = [np.where(np.abs(change) < ROUNDING, 0, change) for change in samples]
    notes = [
        note if not valid else "" if other_valid else f"{other} is invalid: {other_note}"
        for valid, note, other_valid, other_note in zip(
            pairs.valid, pairs.note, pairs.valid_other, pairs.note_other, strict=True
        )
    ]
    return pairs.assign(
        samples=pd.Series(samples, pairs.index, dtype=object),
        value=np.array([change[0] for change in samples], dtype=float),
        clusters=np.minimum(pairs.clusters, pairs.clusters_other),
        n=np.minimum(pairs.n, pairs.n_other),
        valid=pairs.valid & pairs.valid_other,
        note=pd.Series(notes, pairs.index, dtype=str),
        collapsed=pairs.valid_other & ~pairs.valid,
        margin=pairs.margin.fillna(SMALL_EFFECT * pairs.spread_other),
        jump=pairs.jump.where(pairs.digest != pairs.digest_other, 0),
        baseline=pairs.checkpoint_other,
        baseline_value=pairs.value_other,
    )


def banded(rows: pd.DataFrame) -> tuple[pd.DataFrame, list[tuple[np.ndarray, Curve]]]:
    """Adds a band along each curve, and gives each curve with the places of its rows."""
    estimates, valid = (
        list(map(Estimate, rows.samples, rows.clusters, strict=True)),
        rows.valid.to_numpy(bool),
    )
    places = rows.groupby(
        [*RUN, *SERIES, "control", rows.baseline.where(rows.control == "", "")]
    ).indices.values()
    curves, half = (
        [(at, Curve([estimates[row] for row in at], valid[at])) for at in places],
        np.empty(len(rows)),
    )
    for at, curve in curves:
        half[at] = curve.half_width()
    # Where few items flip, their scatter says little: even with none, a share of 3.7 / n may have.
    half = np.hypot(half, unseen_flips(rows))
    return rows.assign(
        low=np.maximum(rows.value - half, -rows.span), high=np.minimum(rows.value + half, rows.span)
    ), curves


def unseen_flips(rows: pd.DataFrame) -> np.ndarray:
    return -np.log(ALPHA / 2) * rows.jump.to_numpy(float) / rows.n.to_numpy(float).clip(min=1)


def _judged(rows: pd.DataFrame) -> pd.DataFrame:
    """With Holm's correction over the curves of the headline metrics, which alone get verdicts."""
    rows, curves = banded(rows)
    tested = (rows.valid & rows.headline & rows.low.notna()).to_numpy(bool)
    measured = list(zip(rows.key, rows.key_other, rows.dataset, rows.slice, rows.metric, strict=True))
    p, detectable = np.full((2, len(rows)), np.nan)
    claims: dict[tuple, tuple[Curve, list[np.ndarray]]] = {}  # runs that share a curve make one claim
    for at, curve in curves:
        if tested[at].any():
            p[at] = np.where(tested[at], curve.p(), np.nan)
            claims.setdefault(tuple(measured[row] for row in at), (curve, []))[1].append(at)

    adjusted = holm([np.nanmin(p[copies[0]]) for _, copies in claims.values()])
    for (curve, copies), floor in zip(claims.values(), adjusted, strict=True):
        for at in copies:
            p[at] = np.maximum(p[at], floor)
            detectable[at] = np.where(tested[at], curve.detectable(ALPHA / len(claims)), np.nan)
    rows = with_verdicts(rows.assign(p=p, detectable=np.where(detectable > 0, detectable, np.nan)))
    return rows.assign(verdict=rows.verdict.where(rows.headline))
