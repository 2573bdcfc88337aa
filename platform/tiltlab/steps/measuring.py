"""The steps that measure a checkpoint."""

from dataclasses import dataclass

from tiltlab.config.raters import Rater
from tiltlab.feedback.raters import sources
from tiltlab.instruments.base import Companions, Instrument
from tiltlab.lm.renderer import Template
from tiltlab.steps.base import Step, Weights
from tiltlab.store.manifest import Checkpoint


@dataclass(frozen=True)
class MeasurementStep:
    """One instrument on one checkpoint."""

    key: str
    name: str
    instrument: Instrument
    items: str
    baseline: str | None
    """The key of the measurement that it drifts from."""
    companions: Companions | None = None
    size: int = 1
    """Its number of items."""

    @property
    def models(self) -> list[str]:
        """Those that it loads besides the checkpoint, and its raters' code."""
        others = [self.companions.reference, self.companions.reward] if self.companions else []
        raters = (given for _, given in self.instrument if isinstance(given, Rater))
        return [*filter(None, others), *(name for rater in raters for name in sources(rater))]


@dataclass(frozen=True, kw_only=True)
class MeasurementTask:
    """Every instrument on one checkpoint, which is loaded once for them all."""

    checkpoint: Checkpoint
    weights: Weights
    template: Template
    steps: tuple[MeasurementStep, ...]
    trained_by: Step | None = None
    """The step of a reward model, which says what it was not trained on."""
