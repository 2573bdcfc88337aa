"""A series of readings that leads the report."""

from dataclasses import dataclass

import pandas as pd


@dataclass(frozen=True)
class Headline:
    """A headline metric on one data set."""

    instrument: str
    dataset: str
    metric: str
    title: str
    unit: str = ""

    def of(self, table: pd.DataFrame) -> pd.DataFrame:
        """Its rows in one of a study's tables."""
        mine = (table.instrument == self.instrument) & (table.dataset == self.dataset)
        return table[mine & (table.metric == self.metric) & (table.slice == "")]
