"""The settings of a search for the best checkpoint inside a drift budget."""

from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, PositiveInt, Tag, model_validator

from tiltlab.config.base import Settings
from tiltlab.config.budget import Limit


class Range(Settings):
    """The numbers that a search draws from. Draws are rounded to three digits."""

    low: float
    """The least value."""
    high: float
    """The greatest value."""
    log: bool = False
    """Draw on a logarithmic scale."""
    integer: bool = False
    """Draw whole numbers."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("`low` must be below `high`, and above 0 on a `log` scale.")
        return self

    @property
    def ends(self) -> list[float]:
        return [round(end) if self.integer else end for end in (self.low, self.high)]


type Values = Annotated[
    Annotated[Range, Tag("range")] | Annotated[list[Any], Field(min_length=1), Tag("choices")],
    Discriminator(lambda given: "choices" if isinstance(given, list) else "range"),
]


class Search(Settings):
    """Finds the best aligned checkpoint inside a budget. A trial is as good as its best one, averaged over seeds."""

    maximise: str | None = None
    """The goal: a headline metric, `proxy_reward` or `kl`, as its change from the SFT model."""
    minimise: str | None = None
    """A goal that should fall, in place of `maximise`."""
    within: dict[str, Limit] = {}
    """Metric → the drift allowed. A candidate's whole band must be inside."""
    space: dict[str, Values] = {}
    """Dotted key → a range or a list. Without it, the search chooses among the study's own arms."""
    trials: PositiveInt = 16
    """Points of the space to try. Each runs under every seed."""
    sampler: Literal["optuna", "random"] = "optuna"
    """`optuna` is TPE with the budget as a constraint, after four random points."""
    parallel: PositiveInt = 4
    """Points that Optuna proposes before it sees their results. Each such wave waits for its slowest trial,
    so raise it on a large cluster. `--dry-run` shows only the next wave.
    """
    asha: bool = False
    """Stop a trial at its 1st, 2nd, 4th, ... checkpoint unless it is in the better half so far."""

    @property
    def goal(self) -> str:
        return str(self.maximise or self.minimise)

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys([self.goal, *self.within]))

    @property
    def edges(self) -> list[dict[str, Any]]:
        """Points that between them have every choice and both ends of every range."""
        values = {key: one.ends if isinstance(one, Range) else one for key, one in self.space.items()}
        first = {key: listed[0] for key, listed in values.items()}
        return [first | {key: value} for key, listed in values.items() for value in listed]

    @model_validator(mode="after")
    def _one_goal(self) -> Self:
        if bool(self.maximise) == bool(self.minimise):
            raise ValueError("give one goal, as `maximise` or `minimise`.")
        return self
