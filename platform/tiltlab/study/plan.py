"""The steps that compute a study, each keyed by everything that its result depends on."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tiltlab.config.base import Source
from tiltlab.config.raters import Rater
from tiltlab.config.stages import METHODS
from tiltlab.config.study import Config
from tiltlab.data.training import Kind, Records
from tiltlab.feedback.sheets import Ranks
from tiltlab.instruments.base import Instrument
from tiltlab.instruments.behaviour import Beside
from tiltlab.lm.renderer import Template
from tiltlab.study.manifest import Checkpoint, Choice, Run
from tiltlab.study.store import Store

TRAINED = ("sft", "reward", *METHODS)
TINY_KEY = "tiny-model"


@dataclass(frozen=True)
class Weights:
    identity: str
    location: str
    step: str | None = None
    """The key of the step that writes them, unless they exist already."""


@dataclass(frozen=True, kw_only=True)
class Rows:
    """Training data, to be tokenized for one model."""

    key: str
    kind: Kind
    source: Source
    read: Records
    fingerprint: str
    model: str
    config: Config
    keep_chats: bool = False


@dataclass(frozen=True, kw_only=True)
class Step:
    key: str
    kind: str
    round: int
    seed: int
    config: Config
    rows: tuple[str, ...]
    """The keys of its data."""
    model: str
    frozen: dict[str, str] = field(default_factory=dict)
    exports: dict[int, str] = field(default_factory=dict)
    """Update → the key of its checkpoint."""
    until: int | None = None
    """The update at which it pauses, so that its readings can decide whether it goes on."""
    rater: Rater | None = None
    ranks: Ranks | None = None
    """What people returned."""

    @property
    def settings(self) -> Any:
        block = "align" if self.kind in METHODS else {"samples": "feedback"}.get(self.kind, self.kind)
        return getattr(self.config, block)

    @property
    def goal(self) -> str:
        """The key that is done once this step has gone as far as the plan takes it."""
        return self.exports[self.until] if self.until else self.key


@dataclass(frozen=True, kw_only=True)
class Probe:
    """One instrument on one checkpoint."""

    key: str
    name: str
    instrument: Instrument
    items: str
    baseline: str | None
    """The key of the measurement that it drifts from."""
    beside: Beside | None = None


@dataclass(frozen=True, kw_only=True)
class Visit:
    """Every instrument on one checkpoint, which is loaded once for them all."""

    checkpoint: Checkpoint
    weights: Weights
    template: Template
    probes: tuple[Probe, ...]
    trained_by: Step | None = None
    """The step of a reward model, which says what it was not trained on."""


@dataclass(frozen=True)
class Trial:
    run: Run
    steps: list[Step]
    visits: list[Visit]
    rows: list[Rows] = field(default_factory=list)
    sheet: tuple[Path, str] | None = None
    """The file in which it awaits people's ranks, and the key of the samples to rank."""

    @property
    def keys(self) -> list[str]:
        return [step.goal for step in self.steps] + [
            probe.key for visit in self.visits for probe in visit.probes
        ]

    def failed(self, store: Store) -> bool:
        return any(store.failure(step.key) for step in self.steps if not store.done(step.goal))

    def settled(self, store: Store) -> bool:
        """Whether running it would compute nothing more."""
        return self.failed(store) or all(store.done(key) or store.failure(key) for key in self.keys)


@dataclass(frozen=True)
class Plan:
    """As far as the results so far decide it. Planning again, once these are in, may add to it."""

    arms: list[Trial]
    searched: bool = False
    choice: Choice | None = None
    confirmation: Trial | None = None
    """The search's choice, on the items that it did not see."""

    @property
    def trials(self) -> list[Trial]:
        return [*self.arms, *filter(None, [self.confirmation])]

    @property
    def keys(self) -> set[str]:
        return {key for trial in self.trials for key in trial.keys}

    @property
    def rows(self) -> list[Rows]:
        return list({rows.key: rows for trial in self.arms for rows in trial.rows}.values())

    @property
    def steps(self) -> list[Step]:
        """Shared ones once."""
        return list({step.key: step for trial in self.trials for step in trial.steps}.values())

    @property
    def visits(self) -> list[Visit]:
        """Shared ones once."""
        return list({visit.probes[0].key: visit for trial in self.trials for visit in trial.visits}.values())
