"""How answers are drawn, from local weights or from an endpoint. Another engine would be another `Sampler`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable


@dataclass(frozen=True)
class Query:
    prompt: str
    temperature: float
    max_tokens: int
    draw: int
    """Tells apart the samples of one prompt."""


@dataclass(frozen=True)
class Reply:
    text: str
    cut_off: bool = False
    failure: str = ""
    """Why the query got no answer, in a few words. Its `text` is then empty."""


@runtime_checkable
class Sampler(Protocol):
    def replies(self, queries: Sequence[Query], concurrency: int) -> list[Reply]: ...
