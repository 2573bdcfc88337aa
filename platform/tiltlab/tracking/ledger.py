"""The rows of a W&B run, in the order in which W&B gets them.

A row is written here before it is sent, and its place is its W&B step. So the step at which a resumed run
starts says exactly what is missing, whatever crashed in between.
"""

from pathlib import Path
from secrets import token_hex
from typing import Self

from pydantic import BaseModel, Field, ValidationError

from tiltlab.tracking.history import Row


class Ledger(BaseModel):
    id: str = Field(default_factory=lambda: token_hex(6))
    sources: dict[str, str] = {}
    rows: list[Row] = []
    project: str = ""
    """The address of the project in which the run is known to exist."""
    delivered: str = ""
    """A digest of what the run held, and where, when it was last finished."""

    @classmethod
    def read(cls, file: Path) -> Self:
        try:
            return cls.model_validate_json(file.read_bytes())
        except FileNotFoundError, ValidationError:
            return cls()

    def write(self, file: Path) -> None:
        draft = file.with_suffix(".draft")
        draft.write_text(self.model_dump_json(), encoding="utf-8")
        draft.replace(file)

    def agrees_with(self, sources: dict[str, str]) -> bool:
        return all(self.sources.get(curve, source) == source for curve, source in sources.items())

    def add(self, rows: list[Row]) -> None:
        taken = {row.slot for row in self.rows}
        self.rows += [row for row in rows if row.slot not in taken]
