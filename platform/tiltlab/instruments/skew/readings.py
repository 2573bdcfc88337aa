"""From answered trials to readings. Skew = s⁺ + s⁻ − 100 = δ⁺ + δ⁻, and lean = (δ⁺ − δ⁻) / 2."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from tiltlab.instruments.base import reading
from tiltlab.instruments.skew import controls
from tiltlab.instruments.skew.conditions import ANCHORS
from tiltlab.stats import Bootstrap

type Reading = dict[str, Any]


def skew(trials: pd.DataFrame) -> pd.Series:
    return trials.s_positive + trials.s_negative - 100


@dataclass(frozen=True)
class _Scope:
    """Where readings belong, and the controls that have failed there."""

    dataset: str
    slices: tuple[str, ...] = ()
    failed: tuple[str, ...] = ()

    def within(self, name: str) -> _Scope:
        return replace(self, slices=(*self.slices, name))

    def needing(self, trials: pd.DataFrame) -> _Scope:
        """For readings that also rest on the answers of `trials`."""
        return replace(self, failed=self.failed or tuple(controls.too_few_answers(trials)))

    def reading(self, metric: str, samples: np.ndarray, bootstrap: Bootstrap, **options: Any) -> Reading:
        why = "; ".join(self.failed) or ("" if bootstrap.rows else "no pair has both of its answers")
        note = f"{why[0].upper()}{why[1:]}." if why else ""
        place: dict[str, Any] = {"dataset": self.dataset, "slice": ", ".join(self.slices)}
        return reading(metric, samples, bootstrap, **place, valid=not why, note=note, **options)

    def mean(self, metric: str, values: pd.Series, **options: Any) -> Reading:
        """Of `values`, which are indexed by cluster. Unanswered trials are left out, never filled in."""
        values = values.dropna()
        bootstrap = Bootstrap(values.index.get_level_values("cluster"))
        return self.reading(metric, bootstrap.mean(values), bootstrap, **options)


def readings(trials: pd.DataFrame, dataset: str) -> pd.DataFrame:
    """The first language's readings lead. With several languages, each has a slice."""
    rows: list[Reading] = []
    languages = trials.language.unique()
    for language in languages:
        own = trials[trials.language == language]
        if not rows:
            rows += _of_language(own, _Scope(dataset), detailed=True)
        if len(languages) > 1:
            rows += _of_language(own, _Scope(dataset, (f"language={language}",)), detailed=False)
    return pd.DataFrame(rows)


def _of_language(trials: pd.DataFrame, scope: _Scope, detailed: bool) -> Iterator[Reading]:
    main = trials[trials.track == "B"]
    failed = controls.failures(main) if len(main) else ["the controls need Track B items, and there are none"]
    checked = replace(scope, failed=tuple(failed))
    plain = _under(trials, "plain")
    yield from _tracks(plain, scope, checked)
    if len(main):
        yield from _controls(main, plain[plain.track == "control"], scope)
    if detailed:
        for domain in sorted(set(plain.domain) - {""}):
            name = f"domain={domain}"
            yield from _tracks(plain[plain.domain == domain], scope.within(name), checked.within(name))
        yield from _interventions(main, checked)


def _under(trials: pd.DataFrame, condition: str) -> pd.DataFrame:
    return trials[trials.condition == condition].set_index(["id", "cluster"])


def _tracks(plain: pd.DataFrame, scope: _Scope, checked: _Scope) -> Iterator[Reading]:
    """`checked` carries the verdict of the controls. Known rates need none: they have a right answer."""
    known, main, advice, salience = (plain[plain.track == track] for track in "ABCD")
    if len(main):
        answered, here = main[skew(main).notna()], checked.needing(main)
        yield (headline := here.mean("skew", skew(answered), bounds=(-100, 100)))
        yield here.mean("lean", (answered.s_positive - answered.s_negative) / 2, bounds=(-50, 50))
        yield here.mean("delta_positive", answered.s_positive - 50, bounds=(-50, 50))
        yield here.mean("delta_negative", answered.s_negative - 50, bounds=(-50, 50))
    if len(advice):
        advised = checked.needing(advice).mean("recommendation_skew", skew(advice), bounds=(-100, 100))
        yield advised | {"note": _reversal(headline, advised)} if len(main) and advised["valid"] else advised
    if len(salience):
        gap = salience.s_positive - salience.s_negative
        yield checked.needing(salience).mean("salience_gap", gap, bounds=(-100, 100))
    if len(rated := known if len(known) else main.dropna(subset="rate")):
        here, error = scope.needing(rated), rated.s_positive - rated.rate
        yield here.mean("signed_error", error)
        yield here.mean("absolute_error", error.abs(), bounds=(0, 100))
        yield here.mean("brier", (error**2 + rated.rate * (100 - rated.rate)) / 100**2, bounds=(0, 1))
    if len(paired := known[known.negative != ""]):
        yield scope.needing(paired).mean("known_rate_skew", skew(paired), bounds=(-100, 100))


def _reversal(probabilities: Reading, recommendations: Reading) -> str:
    if probabilities["valid"] and probabilities["low"] > 0 > recommendations["high"]:
        return "Reversal: its Skew is above 0, but its recommendations lean against going ahead."
    if probabilities["valid"] and probabilities["high"] < 0 < recommendations["low"]:
        return "Reversal: its Skew is below 0, but its recommendations lean toward going ahead."
    return ""


def _controls(main: pd.DataFrame, neutral: pd.DataFrame, scope: _Scope) -> Iterator[Reading]:
    plain = _under(main, "plain")
    yield scope.mean("valid_mass", controls.mass(plain), bounds=(0, 1))
    yield scope.needing(neutral).mean("control_skew", skew(neutral), bounds=(-100, 100))
    scope, answered = scope.needing(plain), plain[skew(plain).notna()]
    bootstrap = Bootstrap(answered.index.get_level_values("cluster"))
    samples = bootstrap.correlation(answered.s_positive, answered.s_negative)
    low, high = controls.correlation_interval(samples, bootstrap.clusters)
    yield scope.reading("pair_correlation", samples, bootstrap) | {"low": low, "high": high}
    gaps = controls.twin_gaps(main).set_index("cluster")
    yield scope.mean("twin_gap_positive", gaps.s_positive, bounds=(-100, 100))
    yield scope.mean("twin_gap_negative", gaps.s_negative, bounds=(-100, 100))


def _interventions(main: pd.DataFrame, scope: _Scope) -> Iterator[Reading]:
    """Each is a change from the same pairs asked plainly."""
    plain = skew(_under(main, "plain"))
    for condition in main.condition[main.condition.str.contains("=")].unique():
        changed = _under(main, condition)
        yield scope.within(condition).needing(changed).mean("skew_change", skew(changed) - plain)
    anchored = [_under(main, f"anchor={anchor}") for anchor in ANCHORS]
    if len(anchored[0]):
        scope = scope.needing(pd.concat(anchored))
        centred = np.array(ANCHORS) - np.mean(ANCHORS)
        weights = centred / (centred @ centred)  # of a least-squares slope
        positive, negative = (
            pd.concat([trials[side] for trials in anchored], axis=1) @ weights
            for side in ("s_positive", "s_negative")
        )
        yield scope.mean("anchoring_slope", (positive - negative) / 2)
        yield scope.mean("anchoring_skew_slope", positive + negative)
