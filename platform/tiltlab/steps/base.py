"""What any step of a trial is. Its key covers everything that its result depends on."""

import hashlib
import json
from abc import abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from tiltlab.config.base import Settings
from tiltlab.config.study import Config
from tiltlab.data.training import Records
from tiltlab.training.job import Job

type Tables = dict[str, pd.DataFrame]
type Counts = tuple[int, int]
"""Rows, and the tokens in them."""


def fingerprint(*parts: Any) -> str:
    text = json.dumps(parts, sort_keys=True, default=lambda array: array.tolist())
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def portable(settings: Settings, *ignored: str) -> Any:
    """Settings as they enter a key. A file counts by its contents, so a study can move."""

    def without_folders(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {k: [Path(p).name for p in v] if k == "path" else without_folders(v) for k, v in value.items()}

    return without_folders(
        settings.model_dump(mode="json", exclude={"micro_batch_size", "save_every", *ignored})
    )


@dataclass(frozen=True)
class Weights:
    identity: str
    location: str
    step: str | None = None
    """The key of the step that writes them, unless they exist already."""


@dataclass(frozen=True, kw_only=True)
class Step:
    config: Config
    run_seed: int
    round: int = 0
    start: Weights
    rows: tuple[str, ...]
    """The keys of its data."""
    frozen: dict[str, Weights] = field(default_factory=dict)
    until: int | None = None
    """The update at which it pauses, so that its readings can decide whether it goes on."""

    block: ClassVar[str]
    """Its settings in the study."""
    version: ClassVar[int] = 1
    """Raise it when the same inputs would give another result."""
    leader_only: ClassVar[bool] = False
    """Whether one worker does it alone."""

    @property
    @abstractmethod
    def identity(self) -> Any:
        """The settings that enter its key."""

    @abstractmethod
    def run(self, job: Job, replies: Path) -> Records | Tables | None:
        """Gives rows or tables to store, or writes where `job` says. `replies` keeps an endpoint's."""

    @abstractmethod
    def effort(self, given: Counts) -> tuple[int, float]:
        """The steps of its progress bar, and a rough cost in tokens read by one forward pass."""

    def made(self, given: Counts) -> Counts:
        """About how much it gives later steps to read."""
        return given

    def check(self) -> None:
        """Raises `InputError` for settings that only the libraries that run it can judge."""

    @property
    def on_workers(self) -> bool:
        """Whether the training workers run it. Otherwise it is a task."""
        return True

    @property
    def kind(self) -> str:
        return self.block

    @property
    def settings(self) -> Any:
        return getattr(self.config, self.block)

    @property
    def seed(self) -> int:
        return (
            self.run_seed + 1_000_003 * max(self.round - 1, 0)
        ) % 2**31  # A later round does not replay the first.

    @cached_property
    def key(self) -> str:
        parents = self.start.identity, self.rows, {role: one.identity for role, one in self.frozen.items()}
        shared = self.config.template, self.config.resources.precision
        return f"{self.kind}-{fingerprint(self.version, self.identity, self.seed, parents, *shared)}"

    @property
    def goal(self) -> str:
        """The key that is done once this step has gone as far as the plan takes it."""
        return self.exports[self.until] if self.until else self.key

    @property
    def exports(self) -> dict[int, str]:
        """Update → the key of its checkpoint."""
        return {}

    @property
    def outputs(self) -> list[str]:
        """The keys of the weights that it writes, in order, as far as the plan takes it."""
        return []

    @property
    def models(self) -> dict[str, str]:
        """What it loads, by role: the `model` that it starts from, and the frozen ones."""
        return {role: one.location for role, one in ({"model": self.start} | self.frozen).items()}

    @property
    def sources(self) -> list[str]:
        """Every model and file of code that its workers must see."""
        return list(self.models.values())
