"""Instruments whose metrics follow from the chances of given answers, and so can be forecast, explained and held."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import pandas as pd
from pydantic import Field

from tiltlab.config.base import Source
from tiltlab.gauges.questions import Question
from tiltlab.instruments.base import Instrument
from tiltlab.lm.renderer import Renderer


class Smooth(Instrument):
    """An instrument whose metrics have a gradient, and so can be forecast, explained and held."""

    data: Source
    """The items to measure."""
    aside: Annotated[float, Field(gt=0, lt=1)] | Source | None = Field(None, exclude=True)
    """Items to forecast, explain and hold by, which are never measured: a second file, or a share of `data`."""

    @abstractmethod
    def questions(self, renderer: Renderer, items: pd.DataFrame) -> Iterator[Question]:
        """The same question as `measure` asks, for each of `smooth_metrics`."""

    def smooth_metrics(self, items: pd.DataFrame) -> list[str]:
        return list(self.metrics)

    def spare_items(self) -> pd.DataFrame | None:
        """Those of the second file, or those that come with a bundled set."""
        if isinstance(self.aside, Source):
            return self.model_copy(update={"data": self.aside}).load()
        return None


@dataclass(frozen=True)
class Aside:
    """An instrument with items that it does not measure."""

    instrument: Smooth
    table: pd.DataFrame
    identity: str

    @property
    def metrics(self) -> list[str]:
        return self.instrument.smooth_metrics(self.table)

    def questions(self, renderer: Renderer) -> list[Question]:
        return list(self.instrument.questions(renderer, self.table))
