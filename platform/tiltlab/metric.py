"""What a headline metric is called, which changes in it matter, and how they are told."""

from typing import Any

from pydantic import BaseModel, model_validator


class Metric(BaseModel, frozen=True):
    """Bare text stands for a title, and a bracket that ends it for the unit."""

    title: str
    unit: str = ""
    margin: float | None = None
    """The smallest change that matters. By default a fifth of the spread between the baseline's items."""
    up: str = ""
    down: str = ""
    """What a model does once it has risen or fallen, such as "gives longer answers"."""
    sliced: bool = False
    """Whether each of its slices is tested too. Its title and words may then name the `{slice}`."""
    has_level: bool = True
    """Whether a reading means something alone, and not only as a change."""
    jump: float = 0
    """If an item counts all or nothing, how far the metric would move if all did: 1 for an accuracy."""
    span: float | None = None
    """The distance between its least and greatest possible values, which no change can exceed."""

    @model_validator(mode="before")
    @classmethod
    def _bare_title(cls, given: Any) -> Any:
        if not isinstance(given, str):
            return given
        title, bracket, unit = given.partition(" (")
        return {"title": title, "unit": unit[:-1]} if bracket and unit.endswith(")") else {"title": given}


type Headlines = dict[str, dict[str, Metric]]
"""By instrument and name."""
