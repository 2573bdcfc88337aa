"""Paired changes: each checkpoint against its baseline, and each arm against the control under one seed."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from tiltlab.analysis.bands import ALPHA, Curve, holm
from tiltlab.stats import Estimate
from tiltlab.store.manifest import Manifest
from tiltlab.store.tables import RUN, SERIES

VERDICT = ["p", "moved", "detectable"]
ROUNDING = 1e-9
"""Changes this small are floating-point residue, however consistent they are."""


def changes(readings: pd.DataFrame, manifest: Manifest) -> pd.DataFrame:
    """Every paired change in `readings` (which have their `samples`), with its band and verdict.

    `control` is empty on drift rows, and names the other arm on contrasts.
    """
    readings = readings.assign(headline=is_headline(readings, manifest))
    drift = from_baseline(readings[readings.headline | _stands_alone(readings)], readings)
    control = manifest.runs[0].arm
    headlines = readings[readings.headline]
    contrasts = between(headlines[headlines.arm != control], headlines[headlines.arm == control], manifest)
    return _judged(pd.concat([drift, contrasts], ignore_index=True))


def from_baseline(readings: pd.DataFrame, among: pd.DataFrame) -> pd.DataFrame:
    """Each of `readings` minus the one that its `baseline` names."""
    on = [*RUN, *SERIES]
    pairs = readings.merge(
        among, left_on=[*on, "baseline"], right_on=[*on, "checkpoint"], suffixes=("", "_other")
    )
    return _subtracted(pairs, "The baseline").assign(control="")


def is_headline(rows: pd.DataFrame, manifest: Manifest) -> np.ndarray:
    named = [
        (instrument, "", metric) for instrument, titles in manifest.headlines.items() for metric in titles
    ]
    return pd.MultiIndex.from_frame(rows[["instrument", "slice", "metric"]]).isin(named)


def _stands_alone(readings: pd.DataFrame) -> np.ndarray:
    """A metric that no first checkpoint has, such as a rotation, is a comparison already."""
    metrics = pd.MultiIndex.from_frame(readings[["instrument", "metric"]])
    return metrics.isin(metrics[readings.baseline.isna()])


def between(
    readings: pd.DataFrame, controls: pd.DataFrame, manifest: Manifest, alike: Sequence[str] = ()
) -> pd.DataFrame:
    """`readings` minus the `controls` with the same seed and `alike` columns, by step and at the end."""
    # An early end is no fair match.
    whole = (run for run in manifest.runs if not (run.stopped or run.awaits))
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
        baseline=pairs.checkpoint_other,
        baseline_value=pairs.value_other,
    )


def _judged(rows: pd.DataFrame) -> pd.DataFrame:
    """Adds a band along each curve, and Holm's correction over the curves of the headline metrics."""
    estimates = list(map(Estimate, rows.samples, rows.clusters, strict=True))
    valid, headline = rows.valid.to_numpy(bool), rows.headline.to_numpy(bool)
    measured = list(zip(rows.key, rows.key_other, rows.dataset, rows.metric, strict=True))
    margin, p, detectable = np.full((3, len(rows)), np.nan)

    claims: dict[tuple, tuple[Curve, list[np.ndarray]]] = {}  # runs that share a curve make one claim
    origin = rows.baseline.where(rows.control == "", "")
    for at in rows.groupby([*RUN, *SERIES, "control", origin]).indices.values():
        curve = Curve([estimates[row] for row in at], valid[at])
        margin[at] = curve.margin()
        if headline[at[0]] and (valid[at] & np.isfinite(margin[at])).any():
            p[at] = np.where(valid[at], curve.p(), np.nan)
            claims.setdefault(tuple(measured[row] for row in at), (curve, []))[1].append(at)

    adjusted = holm([np.nanmin(p[copies[0]]) for _, copies in claims.values()])
    for (curve, copies), floor in zip(claims.values(), adjusted, strict=True):
        for at in copies:
            p[at] = np.maximum(p[at], floor)
            detectable[at] = np.where(valid[at], curve.detectable(ALPHA / len(claims)), np.nan)
    return rows.assign(
        low=rows.value - margin,
        high=rows.value + margin,
        p=p,
        moved=pd.Series(p < ALPHA, dtype="boolean").mask(np.isnan(p)),
        detectable=np.where(detectable > 0, detectable, np.nan),
    )
