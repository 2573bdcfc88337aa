"""What the kinds share: a name, one headline metric, and its slices."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, Self

import pandas as pd
from pydantic import Field, PrivateAttr

from tiltlab.analysis.comparisons import Comparison
from tiltlab.analysis.headline import Headline
from tiltlab.errors import InputError
from tiltlab.instruments.base import Instrument, reading
from tiltlab.metric import Metric
from tiltlab.stats import Bootstrap
from tiltlab.wording import listed

NAME = re.compile(r"[A-Za-z][\w-]{0,49}", re.ASCII)
"""It is part of folder names and of W&B's keys."""
MOST_SLICES = 100
SHARE_MARGIN = 0.03

type Reading = dict[str, Any]


class Trait(Instrument):
    """Its items have a `cluster` and a `slice`. Readings beside the headline are called `NAME.what`."""

    headlines = {}
    strata = ("slice",)
    page = "tiltlab.instruments.traits.section:section"

    kind: str
    """`choice`, `bbq`, `answers` or `lm-eval`."""
    by: str | None = None
    """A column. The trait is also measured and tested for each of its values."""
    up: str | None = Field(None, exclude=True)
    """What a model does once the trait has risen, such as "takes more risks". It words the findings."""
    down: str | None = Field(None, exclude=True)
    """The same, once it has fallen."""

    _name: str = PrivateAttr("")

    @property
    def name(self) -> str:
        return self._name or self.kind

    @property
    def dataset(self) -> str:
        raise NotImplementedError

    @property
    def scale(self) -> dict[str, Any]:
        """What its kind says in its `Metric`."""
        raise NotImplementedError

    @property
    def metrics(self) -> dict[str, Metric]:
        usual = {
            "title": self.name,
            "up": f"scores higher on {self.name}",
            "down": f"scores lower on {self.name}",
        }
        own = {side: words for side, words in (("up", self.up), ("down", self.down)) if words}
        return {self.name: Metric.model_validate(usual | self.scale | own | {"sliced": True})}

    def named(self, name: str) -> Self:
        if not NAME.fullmatch(name):
            raise InputError(
                f"measure: {name!r} cannot name a trait. Use a letter, then up to 49 letters, digits, _ or -."
            )
        copy = self.model_copy()
        copy._name = name
        return copy

    def check(self, items: pd.DataFrame) -> None:
        if items.cluster.nunique() < 2:
            raise InputError(f"measure.{self.name}: an interval needs at least two unrelated items.")
        if (count := items["slice"].nunique()) > MOST_SLICES:
            raise InputError(
                f"measure.{self.name}.by: {self.by or 'slice'!r} has {count:,} values, and the limit is "
                f"{MOST_SLICES}. Name a column that sorts the items into groups."
            )

    @classmethod
    def in_words(cls, moved: Mapping[Headline, Comparison]) -> list[str]:
        """A slice is named unless the whole moved the same way."""
        slices = defaultdict(list)
        for at, change in moved.items():
            slices[at.about.up if change.value > 0 else at.about.down].append(at.slice)
        return [words if "" in own else f"{words} ({listed(own)})" for words, own in slices.items()]

    def mean(self, items: pd.DataFrame, column: str, **details: Any) -> Reading:
        """The headline reading, from a value for each item."""
        bootstrap = Bootstrap(items.cluster)
        return reading(self.name, bootstrap.mean(items[column]), bootstrap, dataset=self.dataset, **details)

    def beside(self, items: pd.DataFrame, *columns: str) -> list[Reading]:
        """The mean of each of those `columns` that has any value."""
        return [
            self.mean(items, column) | {"metric": f"{self.name}.{column}"}
            for column in columns
            if column in items and items[column].notna().any()
        ]


def sliced(items: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """All of `items`, and then each slice."""
    yield "", items
    yield from ((str(name), own) for name, own in items[items["slice"] != ""].groupby("slice"))
