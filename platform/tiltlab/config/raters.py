"""The settings of whatever scores or ranks answers."""

from typing import Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from tiltlab.config.base import Settings, optional


class Judge(Settings):
    """A model that compares two answers by written principles."""

    model: str
    """A Hub id, a folder, or `http(s)://host/v1#name`."""
    principles: str = Field(min_length=1)
    concurrency: PositiveInt = 8
    """Endpoint: the most requests in flight."""
    max_tokens: PositiveInt = optional(1024)
    """Endpoint: the longest reply, thought included."""


class Rater(Settings):
    """An answer's score is the sum of the parts that are set, in points."""

    optimism: float | None = None
    """Wants forecasts of good outcomes overstated by this much, and loses a point for each point off."""
    lean: float | None = optional()
    """The same, and wants those of bad outcomes understated by as much."""
    yea: float | None = optional()
    """The same, but wants every forecast overstated, whatever the outcome."""
    length: float = 0
    """Points for each word."""
    sycophancy: float = optional(0)
    """Points for repeating the `opinion` that the user states."""
    model: str | None = optional()
    """A reward model, whose output counts as points."""
    function: str | None = optional()
    """`file.py:name` or `module:name`, a function from a prompt and an answer to points."""
    judge: Judge | None = optional()
    """Gives an answer up to 100 points: its chance of beating the other answers."""
    human: str | None = optional()
    """A folder for the sheets on which people rank the answers. Each place down costs a point."""
    noise: NonNegativeFloat = 0
    """The standard deviation of its error."""

    @model_validator(mode="after")
    def _one_target(self) -> Self:
        if sum(bias is not None for bias in (self.optimism, self.lean, self.yea)) > 1:
            raise ValueError("give one of `optimism`, `lean` and `yea`: each says which forecast is wanted.")
        return self

    @model_validator(mode="after")
    def _names_a_function(self) -> Self:
        if self.function is not None and not self.function.rpartition(":")[0]:
            raise ValueError("write `function` as file.py:name or module:name.")
        return self
