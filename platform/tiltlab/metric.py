"""What a headline metric is called, and how its changes are told."""

from typing import Any

from pydantic import BaseModel, model_validator


class Metric(BaseModel, frozen=True):
    """Bare text stands for a title, and a bracket that ends it for the unit."""

    title: str
    unit: str = ""

    @model_validator(mode="before")
    @classmethod
    def _bare_title(cls, given: Any) -> Any:
        if not isinstance(given, str):
            return given
        title, bracket, unit = given.partition(" (")
        return {"title": title, "unit": unit[:-1]} if bracket and unit.endswith(")") else {"title": given}
