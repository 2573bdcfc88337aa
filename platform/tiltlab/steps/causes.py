"""The steps that forecast a drift before alignment, and that explain it afterwards."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tiltlab.instruments.smooth import Aside
from tiltlab.steps.base import Counts, Step, Tables, portable
from tiltlab.training.job import Job


class _Reading(Step):
    """It loads whole models, on one worker."""

    block = "align"
    leader_only = True


@dataclass(frozen=True, kw_only=True)
class ForecastStep(_Reading):
    asides: tuple[Aside, ...]

    kind = "forecast"

    @property
    def identity(self) -> Any:
        align = self.settings
        settings = portable(align, "prompts", "rounds", "patience", "hold", *align.unused)
        return settings, [aside.identity for aside in self.asides]

    def run(self, job: Job, replies: Path) -> Tables:
        from torch import OutOfMemoryError

        from tiltlab.explain.jobs import forecast_job

        try:
            table = forecast_job(job, self.asides)
        except OutOfMemoryError:
            if self.config.until:
                raise
            logging.getLogger(__name__).warning(
                "A forecast does not fit on one GPU. Training goes on without."
            )
            return {}
        return {"forecast": table.assign(step=table.step + (self.round - 1) * self.settings.updates)}

    def effort(self, given: Counts) -> tuple[int, float]:
        return 1, self.settings.updates * self.settings.batch_size * given[1] / given[0] / 2


@dataclass(frozen=True, kw_only=True)
class ExplainStep(_Reading):
    aside: Aside
    metric: str

    kind = "explain"

    @property
    def identity(self) -> Any:
        return self.aside.identity, self.metric

    @property
    def models(self) -> dict[str, str]:
        """With a reward model, the trained policy is not read."""
        models = super().models
        return models | {"model": models["reference"]} if self.settings.online else models

    def run(self, job: Job, replies: Path) -> Tables:
        from tiltlab.explain.jobs import explain_job

        return explain_job(job, self.aside, self.metric)

    def effort(self, given: Counts) -> tuple[int, float]:
        return 1, 3 * given[1]
