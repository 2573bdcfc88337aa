"""The one form in which a metric is forecast, explained and held: a mean of what answers are worth."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Question:
    """A metric is the mean, over the questions that have it, of its value under the model's chances of `answers`."""

    item: int
    """An item's questions balance each other, and are always read together."""
    cluster: str
    text: str
    """The user's turn."""
    opening: str = ""
    """What the model is made to say before an answer."""
    answers: Sequence[str]
    """One that starts another counts only where the other does not follow."""
    values: Mapping[str, Sequence[float]]
    """A metric, or `metric.slice` → what each answer is worth."""
    weight: float = 1
    temperature: float = 1
    picks: bool = False
    """Whether the likeliest answer alone counts. The gradient is still that of the chances."""


def metric_of(name: str) -> str:
    """Without its slice."""
    return name.partition(".")[0]
