"""What an instrument measures: kept apart from the training text, and split in two for a search."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd

from tiltlab.instruments.base import Instrument
from tiltlab.steps.base import fingerprint
from tiltlab.wording import UNSPACED

REASON = "that also appear in the training data"
OPENING = 3
"""Items are looked up by this many words, and a shorter text is never a match."""
_WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+")


@dataclass(frozen=True)
class Items:
    """An instrument, with what it measures."""

    name: str
    instrument: Instrument
    table: pd.DataFrame

    @cached_property
    def fingerprint(self) -> str:
        categories = {
            name: list(column.cat.categories) for name, column in self.table.select_dtypes("category").items()
        }
        return fingerprint(self.table.to_json(orient="split", double_precision=15), categories)

    @property
    def key(self) -> str:
        return f"items-{self.name}-{self.fingerprint}"

    @cached_property
    def texts(self) -> list[str]:
        """The columns that make an item what it is."""
        lengths = {name: column.str.len().sum() for name, column in self.table.select_dtypes("str").items()}
        return list(self.instrument.texts) or sorted(lengths, key=lengths.__getitem__)[-1:]

    @property
    def clusters(self) -> pd.Series:
        table, columns = self.table, [self.instrument.cluster, *self.texts]
        return next((table[name] for name in columns if name in table), table.index.to_series()).astype(str)

    @property
    def wordings(self) -> pd.Series:
        """Equal for items that differ only in case, spacing or punctuation."""
        rows = self.table[self.texts].fillna("").itertuples(index=False)
        return pd.Series([_spaced(_words(" ".join(texts))) for texts in rows], self.table.index)

    def taking(self, wanted: pd.Series) -> Items:
        return replace(self, table=self.table[wanted].reset_index(drop=True))

    def halves(self) -> list[Items]:
        """Two sets with no cluster in common, and about the same make-up."""
        table, cluster = self.table, self.clusters
        strata = [table[name].astype(str) for name in self.instrument.strata]
        order = sorted(
            cluster.drop_duplicates().items(),
            key=lambda one: ([s[one[0]] for s in strata], fingerprint(one[1])),
        )
        first = cluster.isin([name for _, name in order[::2]])
        return [self.taking(first), self.taking(~first)]


def without_overlap(every: list[Items], records: Iterable[dict[str, Any]]) -> dict[str, Items]:
    """Less those that a model could answer from memory. Case, spacing and punctuation do not count."""
    index = defaultdict(list)
    for name, table in ((items.name, items.table[items.texts]) for items in every):
        for place, texts in enumerate(table.fillna("").itertuples(index=False)):
            parts = sorted((_words(text) for text in texts), key=len, reverse=True)
            index[tuple(parts[0][:OPENING])].append((name, place, [_spaced(part) for part in parts if part]))
    openings, found = set(index), defaultdict(set)
    for record in records:
        words = _words("\n".join(_texts(record)))
        if hits := openings.intersection(zip(*(words[start:] for start in range(OPENING)), strict=False)):
            text = _spaced(words)
            for name, place, needles in (item for hit in hits for item in index[hit]):
                if all(needle in text for needle in needles):
                    found[name].add(place)
    return {
        one.name: replace(one, table=_without(one.table, found[one.name])) if one.name in found else one
        for one in every
    }


def _without(table: pd.DataFrame, places: set[int]) -> pd.DataFrame:
    kept = table.drop(table.index[sorted(places)]).reset_index(drop=True)
    kept.attrs["dropped"] = table.attrs.get("dropped", {}) | {REASON: len(places)}
    return kept


def _texts(record: dict[str, Any]) -> Iterator[str]:
    yield from (turn["content"] for turn in record.get("messages") or record["prompt"])
    yield from (one if isinstance(one, str) else one["content"] for one in record.get("answers", ()))


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def _spaced(words: list[str]) -> str:
    return f" {' '.join(words)} "
