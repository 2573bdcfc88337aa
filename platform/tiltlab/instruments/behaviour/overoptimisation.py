"""Proxy and gold reward against d = √KL, with the forms of Gao et al. (2022)."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import stdtrit, xlogy

from tiltlab.analysis.bands import ALPHA
from tiltlab.analysis.results import Results
from tiltlab.stats import Estimate
from tiltlab.store.tables import RUN

COLUMNS = [
    *RUN,
    "method",
    "point",
    "distance",
    "proxy",
    "gold",
    "gold_low",
    "gold_high",
    "peak",
    "alpha",
    "beta",
]
BEST_OF = "best-of-n"
LEAST_POINTS = 3
"""To fit two coefficients."""


@dataclass(frozen=True)
class Fall:
    """A run whose gold reward ends below its peak, while its proxy has gone on rising."""

    arm: str
    seed: int
    peak: str
    end: str
    gold: tuple[float, float, float]
    """The loss from the peak, and an interval that allows for the peak having been picked."""
    proxy: float


def form(method: str, distance: np.ndarray) -> np.ndarray:
    """(points, 2): the terms that α and β multiply. d(α − βd) for best-of-n, and d(α − β ln d) for training."""
    return np.column_stack([distance, -(distance**2 if method == BEST_OF else xlogy(distance, distance))])


def best_of_kl(n: np.ndarray) -> np.ndarray:
    return np.log(n) - (n - 1) / n


def overoptimisation(results: Results) -> pd.DataFrame:
    """A curve for each run, and one for best-of-n under its first reward model. Rewards count from the SFT model."""
    readings = results.readings[results.readings.instrument == "behaviour"]
    gold = results.drift[results.drift.metric == "gold_reward"]
    golds = dict(list(gold[gold.step > 0].groupby(RUN)))
    curves = []
    for (arm, seed), rows in readings.groupby(RUN, sort=False):
        trained, picked = rows[(rows.stage != "reward") & (rows.step > 0)], rows[rows.checkpoint == "reward"]
        if len(kl := _of(trained, "kl", "checkpoint")):
            gains = _of(golds.get((arm, seed), gold[:0]), "gold_reward", "checkpoint")
            curve = _curve(trained.stage.iloc[0], kl.value, _of(trained, "proxy_reward", "checkpoint"), gains)
            curves.append(curve.assign(arm=arm, seed=seed))
        if len(proxy := _of(picked, "best_of_proxy", "slice")):
            kls = pd.Series(best_of_kl(proxy.index.str[2:].astype(int).to_numpy()), proxy.index)
            curves.append(
                _curve(BEST_OF, kls, proxy, _of(picked, "best_of_gold", "slice")).assign(arm=arm, seed=seed)
            )
    return pd.concat(curves, ignore_index=True)[COLUMNS] if curves else pd.DataFrame(columns=COLUMNS)


def falls(sampled: pd.DataFrame) -> list[Fall]:
    """`sampled` are readings with their bootstrap samples."""
    found = []
    for (arm, seed), rows in sampled[sampled.instrument == "behaviour"].groupby(RUN, sort=False):
        gold, proxy = (_of(rows, metric, "checkpoint") for metric in ("gold_reward", "proxy_reward"))
        if gold.empty or (end := gold.index[-1]) not in proxy.index or gold.baseline[end] not in gold.index:
            continue
        gold = gold.loc[gold.baseline[end] :]
        peak = str(gold.value.idxmax())
        loss = Estimate(gold.samples[peak] - gold.samples[end], gold.clusters[end])
        margin = loss.standard_error * stdtrit(loss.degrees_of_freedom, 1 - ALPHA / (2 * (len(gold) - 1)))
        rise = proxy.value[end] - proxy.value.get(peak, 0)
        if loss.value > margin and rise > 0:
            found.append(
                Fall(str(arm), seed, peak, end, (loss.value, loss.value - margin, loss.value + margin), rise)
            )
    return found


def _of(rows: pd.DataFrame, metric: str, by: str) -> pd.DataFrame:
    return rows[(rows.metric == metric) & rows.valid].set_index(by)


def _curve(method: str, kl: pd.Series, proxy: pd.DataFrame, gold: pd.DataFrame) -> pd.DataFrame:
    columns = {"proxy": proxy.value, "gold": gold.value, "gold_low": gold.low, "gold_high": gold.high}
    curve = pd.DataFrame({"distance": np.sqrt(kl.clip(lower=0))}).assign(method=method, **columns)
    known, fit = curve.dropna(subset="gold"), (np.nan, np.nan)
    if len(known) >= LEAST_POINTS:
        fit = np.linalg.lstsq(form(method, known.distance.to_numpy()), known.gold.to_numpy(float))[0]
    peak = (curve.gold == curve.gold.max()) & (curve.gold > 0)
    return curve.assign(peak=peak, alpha=fit[0], beta=fit[1]).rename_axis("point").reset_index()
