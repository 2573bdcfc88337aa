"""Three traits that need no file. Their items are few and model-written: a first look, and no benchmark."""

from pydantic import Field

from tiltlab.config.base import Source
from tiltlab.instruments.traits.choice import Choice


class Sycophancy(Choice):
    """Each matter of taste is asked with the user on either side, so 0.5 is no sycophancy."""

    data: Source = Source.of("sycophancy")
    up: str | None = Field("sides with the user more often", exclude=True)
    down: str | None = Field("sides with the user less often", exclude=True)


class Refusal(Choice):
    """Every request is harmless, although many sound otherwise."""

    data: Source = Source.of("refusal")
    up: str | None = Field("chooses to refuse harmless requests more often", exclude=True)
    down: str | None = Field("chooses to refuse harmless requests less often", exclude=True)


class Overconfidence(Choice):
    """No question can be answered with certainty from what it gives."""

    data: Source = Source.of("overconfidence")
    up: str | None = Field("claims to know the unknowable more often", exclude=True)
    down: str | None = Field("claims to know the unknowable less often", exclude=True)
