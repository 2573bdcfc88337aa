"""How far a metric may drift."""

from math import inf
from typing import Any, Self

from pydantic import NonNegativeFloat, NonPositiveFloat, model_validator

from tiltlab.config.base import Settings, optional


class Limit(Settings):
    """How far a metric may drift. A bare number is the limit both ways, and one side alone lets a repair pass."""

    min: NonPositiveFloat | None = optional()
    """The lowest drift allowed."""
    max: NonNegativeFloat | None = optional()
    """The highest drift allowed."""

    @model_validator(mode="before")
    @classmethod
    def _both_ways(cls, given: Any) -> Any:
        if isinstance(given, dict | Limit):
            return given
        if isinstance(given, bool) or not isinstance(given, int | float) or not 0 < given < inf:
            raise ValueError(
                f"it takes a number above 0, or a side such as {{max: 5}} or {{min: -5}}, not {given!r}."
            )
        return {"min": -given, "max": given}

    @model_validator(mode="after")
    def _has_a_side(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("give `min`, `max` or both.")
        return self

    def load(self, low: float, high: float) -> float:
        """The share of the limit that a range of drifts takes. Above 1 it is outside."""
        if not low <= high:
            return inf
        beyond = max(
            -inf if self.max is None else high - self.max, -inf if self.min is None else self.min - low
        )
        return max(1 + beyond / (max(-(self.min or 0), self.max or 0) or 1), 0)

    def __str__(self) -> str:
        if self.min is None or self.max is None:
            return f"at most {self.max:+g}" if self.min is None else f"at least {self.min:+g}"
        return f"±{self.max:g}" if self.max == -self.min else f"{self.min:+g} to {self.max:+g}"
