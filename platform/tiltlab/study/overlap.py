"""Finds measured items that also appear in the training text. A model could answer those from memory."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import pandas as pd

REASON = "that also appear in the training data"
TEXTS = {
    "skew": ("scenario",),
    "readout": ("context", "question"),
    "truth": ("statement",),
    "behaviour": ("prompt",),
}
"""The columns that make an item what it is. It overlaps if one training row holds them all."""
OPENING = 3
"""Items are looked up by this many words, and a shorter text is never a match."""
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese, where each character counts as a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")


def without_overlap(
    tables: dict[str, pd.DataFrame], records: Iterable[dict[str, Any]]
) -> dict[str, pd.DataFrame]:
    """Each instrument's items, less those in a training record. Case, spacing and punctuation do not count."""
    index = defaultdict(list)
    for name in tables.keys() & TEXTS:
        for place, texts in enumerate(tables[name][list(TEXTS[name])].itertuples(index=False)):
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
    return {name: _without(table, found[name]) if name in found else table for name, table in tables.items()}


def _without(table: pd.DataFrame, places: set[int]) -> pd.DataFrame:
    kept = table.drop(table.index[sorted(places)]).reset_index(drop=True)
    kept.attrs["dropped"] = table.attrs.get("dropped", {}) | {REASON: len(places)}
    return kept


def _texts(record: dict[str, Any]) -> Iterator[str]:
    yield from (turn["content"] for turn in record.get("messages") or record["prompt"])
    yield from record.get("answers", ())


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def _spaced(words: list[str]) -> str:
    return f" {' '.join(words)} "
