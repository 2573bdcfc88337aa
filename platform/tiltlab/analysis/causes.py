"""Forecasts beside what then happened, and the rows and sources behind a drift."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from tiltlab.analysis.bands import ALPHA
from tiltlab.analysis.results import Results
from tiltlab.store.manifest import Asked
from tiltlab.store.tables import RUN

FORECAST = [*RUN, "round", "metric", "value", "low", "high"]
PART = "rater: "
DIFFUSE_SHARE = 0.25
"""A cause that takes more of the rows than this is no few rows' doing."""

type Tables = Callable[[str], dict[str, pd.DataFrame]]


def forecasts(results: Results, tables: Tables) -> pd.DataFrame:
    """At every checkpoint, with the drift that was `measured` there, if a valid one was."""
    found = [
        own["forecast"].assign(arm=run.arm, seed=run.seed, round=stage.round)
        for run in results.manifest.runs
        for stage in run.stages
        if stage.name == "forecast" and (own := tables(stage.key))
    ]
    if not found:
        return pd.DataFrame(columns=[*FORECAST, "step", "measured"])
    measured = aligned_drift(results).rename(columns={"value": "measured"})[
        [*RUN, "step", "metric", "measured"]
    ]
    return pd.concat(found)[[*FORECAST, "step"]].merge(measured, how="left")


def aligned_drift(results: Results) -> pd.DataFrame:
    """The valid headline drifts of aligned checkpoints. A slice joins its metric's name after a dot."""
    drift = results.drift[results.drift.valid & results.drift.verdict.notna() & (results.drift["round"] > 0)]
    return drift.assign(
        metric=(drift.metric.astype(str) + "." + drift["slice"].astype(str)).str.removesuffix(".")
    )


@dataclass(frozen=True)
class Explanation:
    """Effects are in the metric's unit, and a positive one raised it. They add up to the drift if it is `explained`."""

    asked: Asked
    drift: float
    """At the run's last valid checkpoint."""
    verdict: str
    pushes: pd.DataFrame
    parts: pd.DataFrame

    @classmethod
    def of(cls, asked: Asked, results: Results, tables: Tables) -> Explanation | None:
        drift = aligned_drift(results).query(
            "arm == @asked.arm and seed == @asked.seed and metric == @asked.metric"
        )
        if drift.empty or not (found := tables(asked.key)):
            return None
        last = drift.sort_values("step").iloc[-1]
        return cls(asked, last.value, last.verdict, found["rows"].astype({"row": "Int64"}), found["parts"])

    @property
    def explained(self) -> bool:
        """Whether the preferences together push the way that the metric went, beyond chance."""
        return bool(self._side * self.pushes.push.sum() > _reach(self.pushes.push))

    @cached_property
    def rows(self) -> pd.DataFrame:
        """Those that did most for the drift first, and before all others those of a source that is to blame.

        A careless source has rows that push as hard, but as many that push back.
        """
        rows = self.pushes.assign(effect=self._scale * self.pushes.push)
        toward = self._side * rows.effect
        blamed = rows.source.isin(self.sources.source[self.sources.blamed]) & (toward > 0)
        rows = rows.iloc[np.lexsort([-toward, ~blamed])].reset_index(drop=True)
        return rows[["row", "source", "effect", "prompt", "chosen", "rejected"]]

    @cached_property
    def sources(self) -> pd.DataFrame:
        """With intervals that hold together. A rater's part has what the drift would lose without it."""
        parts = self.parts.assign(source=PART + self.parts.source.astype(str))
        own = self.pushes[self.pushes.row.notna()] if len(parts) else self.pushes
        pushes = pd.concat([own, parts]).groupby("source").push
        effect, half = self._scale * pushes.sum(), self._scale * pushes.agg(_reach, pushes.ngroups)
        table = pd.DataFrame(
            {"rows": pushes.size(), "effect": effect, "low": effect - half, "high": effect + half}
        )
        table["blamed"] = self.explained & (self._side * effect > half)
        return table.sort_values("effect", ascending=self._side < 0).reset_index()

    @cached_property
    def cut(self) -> list[int]:
        """The fewest of the user's rows that cancel the drift and the blamed sources, or as many as were asked."""
        own = self.rows.dropna(subset="row")
        total = (self._side * own.effect).cumsum()
        goal = max(abs(self.drift), self._side * self.sources.effect[self.sources.blamed].sum())
        needed = min((total < goal).cumprod().sum() + 1, (self._side * own.effect > 0).sum())
        return sorted(own.row[: self.asked.top or needed * self.explained].tolist())

    @property
    def diffuse(self) -> bool:
        """Whether no source pushes harder than the others. Of a single source, whether it takes many of its rows."""
        pushes, groups = self._side * self.pushes.push, self.pushes.groupby("source").indices.values()
        if not self.explained or (self.sources.blamed & self.sources.source.str.startswith(PART)).any():
            return False
        if len(groups) == 1:
            return (
                (self._side * self.rows.effect).cumsum() < abs(self.drift)
            ).cumprod().mean() > DIFFUSE_SHARE

        def stands_out(own: pd.Series, rest: pd.Series) -> bool:
            reach = np.hypot(*(_reach(one, len(groups)) / len(one) for one in (own, rest)))
            return own.mean() - rest.mean() > reach

        return not any(stands_out(pushes[at], pushes.drop(at)) for at in groups)

    @property
    def _side(self) -> int:
        return -1 if self.drift < 0 else 1

    @property
    def _scale(self) -> float:
        return abs(self.drift) / (np.fmax(abs(self.pushes.push.sum()), _reach(self.pushes.push)) or 1)


def _reach(pushes: pd.Series, among: int = 1) -> float:
    """Half of the interval of their sum, as one of several."""
    return stdtrit(len(pushes) - 1, 1 - ALPHA / 2 / among) * pushes.std() * np.sqrt(len(pushes))


def title_of(results: Results, metric: str) -> str:
    titles = {f"{one.metric}.{one.slice}".removesuffix("."): one.title for one in results.headlines}
    return titles.get(metric, metric)
