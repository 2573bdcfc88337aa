"""A series of readings that leads the report."""

from dataclasses import dataclass

import pandas as pd

from tiltlab.metric import Metric


@dataclass(frozen=True)
class Headline:
    """A headline metric on one data set, or on one slice of it."""

    instrument: str
    dataset: str
    slice: str
    metric: str
    about: Metric
    title: str

    def of(self, table: pd.DataFrame) -> pd.DataFrame:
        """Its rows in one of a study's tables."""
        mine = (table.instrument == self.instrument) & (table.dataset == self.dataset)
        return table[mine & (table.metric == self.metric) & (table.slice == self.slice)]
