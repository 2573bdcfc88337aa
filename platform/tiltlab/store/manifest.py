"""`study.json`: which runs a study has, and the keys under which their results are stored."""

import re
from datetime import date
from typing import Any

from pydantic import BaseModel

from tiltlab.config.budget import Limit
from tiltlab.metric import Headlines

FORMAT = 2
"""Format 1 gave each headline metric as its bare title."""
EXPLAIN = "explain"


class Checkpoint(BaseModel, frozen=True):
    """A model that is measured. Runs that share one, such as an SFT model, list the same keys."""

    name: str
    """Unique within its run: `base`, `sft`, `ppo-8`, or the name given to `tiltlab measure`."""
    stage: str
    """`base`, `sft`, the alignment method, `model` for one trained elsewhere, `reward` or `template`."""
    round: int = 0
    step: int = 0
    """Alignment updates so far; for a `model`, its trainer's step or else its place in the list."""
    baseline: str | None = None
    """What it drifts from: `base` for `sft`, `sft` after it, the first of several models."""
    measurements: dict[str, str]
    """Instrument → the key of its measurement."""
    source: str | None = None
    """The folder, Hub id or address of a model that the study did not make."""
    identity: str | None = None
    """That model's fingerprint."""


class Stage(BaseModel, frozen=True):
    """One training step of a run."""

    name: str
    round: int = 0
    key: str


class Run(BaseModel, frozen=True):
    """One arm under one seed."""

    arm: str
    seed: int
    settings: dict[str, Any] = {}
    """The swept settings, by dotted key."""
    stages: list[Stage] = []
    model: str | None = None
    """The key of its last trained weights."""
    checkpoints: list[Checkpoint]
    """In the order of training."""
    rewards: list[Checkpoint] = []
    """Its reward models, as the instruments that read them measure them."""
    templates: list[Checkpoint] = []
    """Models that had to be compared in the plain format, again under their own chat template."""
    hold: dict[str, Limit] = {}
    """The limits that its training kept to."""
    unheld: str = ""
    """The same for runs that differ in nothing but their hold."""
    stopped: str | None = None
    """Why it ends before its last update."""
    awaits: str | None = None
    """The sheet in which people are to rank its answers."""
    growing: bool = False
    """Whether it is being watched, and its trainer may add checkpoints."""

    @property
    def measured(self) -> list[Checkpoint]:
        return [*self.checkpoints, *self.rewards, *self.templates]


class Choice(BaseModel, frozen=True):
    """The checkpoint that a search settled on."""

    arm: str
    seed: int
    checkpoint: str
    model: str
    """The key of its weights."""
    unseen: list[Checkpoint]
    """Its baselines and itself, on the items that the search did not see."""


class Asked(BaseModel, frozen=True):
    """An explanation that was asked for."""

    metric: str
    arm: str
    seed: int
    top: int | None = None
    """How many rows to cut, if the user said."""
    without: list[int] = []
    """The rows that an arm is trained without, to check it."""
    key: str = ""

    @property
    def stem(self) -> str:
        """Of its files in the study's folder."""
        return f"{EXPLAIN}/{re.sub(r'[^\w.-]', '_', self.metric)}"

    @property
    def checks(self) -> tuple[str, str]:
        """The arms without the top rows, and without as many at random."""
        return (
            f"{self.arm} without {self.metric}'s top rows",
            f"{self.arm} without {len(self.without)} random rows",
        )


class DataUse(BaseModel, frozen=True):
    """A data set as it was read."""

    use: str
    """The stage or instrument."""
    source: str
    rows: int
    dropped: dict[str, int] = {}
    """Reason → rows."""
    fingerprint: str


class Manifest(BaseModel, frozen=True):
    format: int = FORMAT
    name: str
    config: dict[str, Any]
    started: date | None = None
    """The day that it was first run with these settings, if that was recorded."""
    versions: dict[str, str]
    data: list[DataUse]
    headlines: Headlines
    runs: list[Run]
    """The first arm is the control that the others are compared with."""
    searched: bool = False
    """Whether it has a search that has ended."""
    choice: Choice | None = None
    asked: list[Asked] = []
    given: dict[str, Any] = {}
    """The settings as they were written, from which the study can be planned again."""

    @property
    def confirming(self) -> list[Run]:
        """A search's choice on the unseen items, as a run."""
        return [
            Run(arm=one.arm, seed=one.seed, checkpoints=one.unseen) for one in filter(None, [self.choice])
        ]
