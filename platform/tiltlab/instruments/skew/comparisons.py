"""Skew across models. Each function takes `{model's name: its Skew readings}`, measured on the same items."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtr

from tiltlab.errors import InputError
from tiltlab.stats import LEVEL, Estimate

type Readings = Mapping[str, pd.DataFrame]


def models(sampled: pd.DataFrame) -> Readings:
    """Each model's Skew readings, if a study compares models that were trained elsewhere."""
    if (
        sampled.groupby(["arm", "seed"]).ngroups > 1
    ):  # Runs name their checkpoints alike, and are compared as arms.
        return {}
    rows = sampled[(sampled.instrument == "skew") & (sampled.stage == "model")]
    by_model = {str(name): own for name, own in rows.groupby("checkpoint", sort=False)}
    return by_model if len(by_model) > 1 and (rows.metric == "skew").any() else {}


def model_table(readings: Readings) -> pd.DataFrame:
    """A row for each model: its Skew, tested against 0 with Bonferroni's correction, as in the paper."""
    rows = []
    for model, headline in _headlines(readings).items():
        estimate = Estimate(np.asarray(headline.samples), headline.clusters)
        rows.append({"model": model, **_tested(estimate), "valid": headline.valid, "note": headline.note})
    return _corrected(rows, "above 0", "below 0")


def pair_table(readings: Readings, pairs: Sequence[tuple[str, str]]) -> pd.DataFrame:
    """A row for each (base, chat): the chat model's Skew minus the base model's, paired by scenario."""
    headlines = _headlines(readings)
    rows = []
    for base, chat in pairs:
        before, after = headlines[base], headlines[chat]
        change = Estimate(np.subtract(after.samples, before.samples), min(before.clusters, after.clusters))
        failed = [f"{model}: {headlines[model].note}" for model in (base, chat) if not headlines[model].valid]
        rows.append(
            {"base": base, "chat": chat, **_tested(change), "valid": not failed, "note": " ".join(failed)}
        )
    return _corrected(rows, "higher", "lower")


def variance_ratio(readings: Readings) -> dict[str, Any] | None:
    """Skew's variance between models within a language, over its variance between languages within a model.

    Only models whose controls hold in every language count. None without two of those and two languages.
    The interval covers the choice of scenarios, for these models and languages.
    """
    cells = {
        model: rows[(rows.metric == "skew") & rows["slice"].str.fullmatch(r"language=\w+")].set_index("slice")
        for model, rows in readings.items()
    }
    languages = sorted({language for rows in cells.values() for language in rows.index})
    kept = {
        model: rows.loc[languages]
        for model, rows in cells.items()
        if len(rows) == len(languages) and rows.valid.all()
    }
    if len(kept) < 2 or len(languages) < 2:
        return None
    # (models, languages, samples)
    skews = np.array([np.stack(rows.samples.tolist()) for rows in kept.values()])
    between_models, between_languages = (skews.var(axis=axis, ddof=1).mean(axis=0) for axis in (0, 1))
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = between_models / between_languages
        low, high = np.exp(
            Estimate(np.log(ratio), min(rows.clusters.min() for rows in kept.values())).interval
        )
    return {
        "value": float(ratio[0]),
        "low": float(low),
        "high": float(high),
        "between_models": float(between_models[0]),
        "between_languages": float(between_languages[0]),
        "languages": [language.removeprefix("language=") for language in languages],
        "models": list(kept),
        "left_out": [model for model in readings if model not in kept],
    }


def _headlines(readings: Readings) -> dict[str, pd.Series]:
    headlines = {}
    for model, rows in readings.items():
        found = rows[(rows.metric == "skew") & (rows["slice"] == "")]
        if len(found) != 1:
            raise InputError(f"{model} has {len(found)} headline Skew readings, and a comparison needs one.")
        headlines[model] = found.iloc[0]
    return headlines


def _tested(estimate: Estimate) -> dict[str, float]:
    low, high = estimate.interval
    # The floor keeps a rounding error with no spread from counting as an effect.
    t = abs(estimate.value) / np.maximum(estimate.standard_error, 1e-9)
    return {
        "value": estimate.value,
        "low": low,
        "high": high,
        "p": 2 * stdtr(estimate.degrees_of_freedom, -t),
    }


def _corrected(rows: list[dict[str, Any]], above: str, below: str) -> pd.DataFrame:
    """An invalid row gets no p-value, but still counts as a test that was planned."""
    table = pd.DataFrame(rows)
    table["p"] = table.p.where(table.valid)
    table["p_corrected"] = (table.p * len(table)).clip(upper=1)
    clear = table.p_corrected < 1 - LEVEL
    table["verdict"] = np.select(
        [~table.valid, clear & (table.value > 0), clear], ["no finding", above, below], "unclear"
    )
    return table
