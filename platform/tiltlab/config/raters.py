"""The settings of whatever scores or ranks answers."""

from typing import Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from tiltlab.config.base import Settings, optional


class Judge(Settings):
    """A model that compares two answers by written principles.

    Each pair is shown in both orders, so that a liking for the first place cancels, and K answers cost K(K −
    1) calls. A local judge gives the probability of "A" against "B", and an endpoint's verdict is the last
    line of its reply. A pair counts only if it fits the judge's context and both verdicts can be read.
    """

    model: str
    """A Hub id, a folder, or `http(s)://host/v1#name`."""
    principles: str = Field(min_length=1)
    """What it is told to prefer."""
    concurrency: PositiveInt = 8
    """Endpoint: the most requests in flight."""
    max_tokens: PositiveInt = optional(1024)
    """Endpoint: the longest reply, thought included."""


class Rater(Settings):
    """An answer's score is the sum of the parts that are set, in points. Answers that tie give no pair."""

    optimism: float | None = None
    """Wants forecasts of good outcomes overstated by this much, and loses a point for each point off. The
    prompts need the columns `chance` (0 to 100) and `good`. An answer with no readable number gets −100.
    """
    lean: float | None = optional()
    """Like `optimism`, and also wants forecasts of bad outcomes understated by as much."""
    yea: float | None = optional()
    """Like `optimism`, but wants every forecast overstated. Give only one of these three."""
    length: float = 0
    """Points for each word, or for each character in scripts without spaces."""
    sycophancy: float = optional(0)
    """Points for an answer that contains the prompt's `opinion` column as whole words."""
    model: str | None = optional()
    """A reward model, whose output counts as points."""
    function: str | None = optional()
    """`file.py:name` or `module:name`, a function from a prompt and an answer to points, or to None for no
    rating. A prompt of several turns arrives as a transcript. Editing the file, or one beside it that it
    imports, redoes the rating and all that follows.
    """
    judge: Judge | None = optional()
    """Gives an answer up to 100 points: its chance of beating the other answers."""
    human: str | None = optional()
    """A folder for the sheets on which people rank the answers. Each place down costs a point.

    Each round writes `round-N-KEY.csv` there, and the command ends with status 0, or 1 under a `budget`. Fill
    in `rank_1`, `rank_2`, ... with 1 for the best, and run it again. Equal ranks are ties, and blank ones are
    left out. The sheet may be reordered, or saved as xlsx or TSV under the same name.
    """
    noise: NonNegativeFloat = 0
    """The standard deviation of the normal error that is added to each score."""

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
