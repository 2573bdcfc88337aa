"""The steps that make a round's preferences: sampling the policy's answers, and rating them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tiltlab.config.raters import Rater
from tiltlab.data.training import Records
from tiltlab.feedback.raters import parts, rank, sources
from tiltlab.feedback.sheets import Ranks
from tiltlab.steps.base import Counts, Step, portable
from tiltlab.training.job import Job


class SamplingStep(Step):
    block, kind = "feedback", "samples"

    @property
    def identity(self) -> Any:
        return portable(self.settings, "data", "rater"), self.config.align.max_answer_tokens

    def run(self, job: Job, replies: Path) -> Records:
        from tiltlab.feedback.samples import sample_for_rating

        return Records(sample_for_rating(job.model, job.rows, self.config, job.resources, self.seed), {})

    def effort(self, given: Counts) -> tuple[int, float]:
        return 1, self.made(given)[1]

    def made(self, given: Counts) -> Counts:
        prompts, answers = (
            self.settings.prompts,
            self.settings.answers * self.config.align.max_answer_tokens // 2,
        )
        return prompts, prompts * (given[1] // given[0] + answers)


@dataclass(frozen=True, kw_only=True)
class RatingStep(Step):
    rater: Rater
    contents: Any
    """The rater as it enters a key."""
    ranks: Ranks | None = None
    """What people returned."""

    block = "feedback"
    leader_only = True

    @property
    def identity(self) -> Any:
        return (self.contents, self.ranks) if self.ranks else self.contents

    @property
    def on_workers(self) -> bool:
        return not any(part.slow for part in parts(self.rater).values())

    @property
    def models(self) -> dict[str, str]:
        return {}

    @property
    def sources(self) -> list[str]:
        return sources(self.rater)

    def run(self, job: Job, replies: Path) -> Records:
        return rank(self.rater, job.rows, self.seed, replies, self.ranks)

    def effort(self, given: Counts) -> tuple[int, float]:
        return 1, 0
