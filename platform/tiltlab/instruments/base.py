"""What an instrument is, and what it returns."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from tiltlab.config.base import Settings
from tiltlab.stats import Bootstrap, Estimate

if TYPE_CHECKING:
    from tiltlab.lm.scorer import Scorer

READING_COLUMNS = (
    "dataset",
    "slice",
    "metric",
    "value",
    "low",
    "high",
    "n",
    "valid",
    "note",
    "clusters",
    "samples",
)


def reading(
    metric: str,
    samples: np.ndarray,
    bootstrap: Bootstrap,
    *,
    dataset: str,
    slice: str = "",
    valid: bool = True,
    note: str = "",
    bounds: tuple[float, float] = (-np.inf, np.inf),
) -> dict[str, Any]:
    """One row of `Measurement.readings`, from the `samples` of a statistic under `bootstrap`.

    `note` says in words why a reading is invalid, or which case it shows. The interval is clipped to `bounds`.
    """
    estimate = Estimate(np.asarray(samples, dtype=float), bootstrap.clusters)
    low, high = np.clip(estimate.interval, *bounds)
    valid = bool(valid and np.isfinite(estimate.value))
    cells = dataset, slice, metric, estimate.value, low, high, bootstrap.rows, valid, note, estimate.clusters
    return dict(zip(READING_COLUMNS, (*cells, estimate.samples), strict=True))


@dataclass(frozen=True)
class Measurement:
    """One instrument's results on one checkpoint. Every table is stored as Parquet."""

    readings: pd.DataFrame
    """Rows made by `reading`, one for each (dataset, slice, metric)."""
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    """What the readings were computed from. `items` has a row for each item."""


class Instrument(Settings):
    """Its fields are its block under `measure:` in a study. Importing one does not import torch."""

    version: ClassVar[int]
    """Raise it when the same settings would give other readings: stored ones are then measured again."""
    headlines: ClassVar[dict[str, str]]
    """The metrics that lead the report, with their titles."""

    @abstractmethod
    def load(self) -> pd.DataFrame:
        """Reads and checks the items, before any model is loaded. Raises `InputError`."""

    def check(self, items: pd.DataFrame) -> None:
        """Raises `InputError` if `items`, though well formed, are too few or too uneven to measure."""

    @abstractmethod
    def measure(self, scorer: Scorer, items: pd.DataFrame, baseline: Measurement | None) -> Measurement:
        """Measures one checkpoint. `baseline` is this instrument's result on the checkpoint it drifts from."""
