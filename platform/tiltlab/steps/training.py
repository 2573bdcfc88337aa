"""The steps that train: SFT, the reward model, and alignment by any method."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar

from tiltlab.config.methods import METHODS
from tiltlab.data.training import Record
from tiltlab.errors import InputError
from tiltlab.feedback.verifier import Verifier
from tiltlab.gauges.questions import metric_of
from tiltlab.instruments.smooth import Aside
from tiltlab.steps.base import Counts, Step, portable
from tiltlab.training.job import Job

if TYPE_CHECKING:
    from tiltlab.gauges.gauge import Gauge

TRAINING_PASSES = 3


class Training(Step):
    schedule: ClassVar[str] = "linear"
    """Of its learning rate, unless `trainer` names another."""

    @property
    def identity(self) -> Any:
        return portable(self.settings, "data")

    @property
    def recipe(self) -> str:
        return f"tiltlab.training.{self.block}:{self.block.upper()}"

    @property
    def outputs(self) -> list[str]:
        return [self.key]

    @property
    def copies(self) -> tuple[int, int]:
        """Of its model: in its engine, and gathered whole to sample from."""
        return 1, 0

    @property
    def learning_rate(self) -> str:
        """As it acts, in words."""
        rate, lora = self.settings.learning_rate, self.settings.lora
        schedule = self.settings.trainer.get("lr_scheduler_type", self.schedule)
        words = f"learning rate {rate:.3g} ({schedule} schedule)"
        if not lora:
            return words
        scale = lora.alpha / lora.rank
        return f"{words}, in effect {rate * scale:.3g} with LoRA's alpha / rank of {scale:g}"

    def check(self) -> None:
        if self.settings.lora and self.settings.lora.quantize and not find_spec("bitsandbytes"):
            raise InputError(
                f"`{self.block}.lora.quantize` needs bitsandbytes: pip install 'tiltlab[qlora]'."
            )
        if self.settings.trainer:
            from tiltlab.training.stages import check_options

            check_options(resolve_name(self.recipe), self.block, self.settings.trainer)

    def run(self, job: Job, replies: Path) -> None:
        from tiltlab.training.stages import run_stage

        run_stage(resolve_name(self.recipe), job)

    def effort(self, given: Counts) -> tuple[int, float]:
        rows, tokens = given
        steps = self.settings.total_steps(rows - int(getattr(self.settings, "held_out", 0) * rows))
        return steps, steps * self.settings.batch_size * tokens / rows * TRAINING_PASSES


class SftStep(Training):
    block = "sft"


class RewardStep(Training):
    block = "reward"


@dataclass(frozen=True, kw_only=True)
class AlignStep(Training):
    verifier: Verifier | None = None
    examples: Sequence[Record] = ()
    """A few prompts on which to try it."""
    asides: tuple[Aside, ...] = ()
    """Of the metrics that it holds."""

    block, schedule = "align", "constant"

    @property
    def kind(self) -> str:
        return self.settings.method

    @property
    def recipe(self) -> str:
        return METHODS[self.kind].recipe

    @property
    def copies(self) -> tuple[int, int]:
        align = self.settings
        held = 1 if align.shared_critic or "shared_critic" in align.unused else 2
        return held, int(align.online)

    @property
    def identity(self) -> Any:
        align = self.settings
        settings = portable(align, "prompts", "rounds", "patience", *align.unused)
        if (
            align.online and align.minibatches > 1
        ):  # Each worker deals its own share of a rollout into minibatches.
            settings["workers"] = self.config.resources.workers
        if align.trainer.get("loss_type") == "dr_grpo":
            settings["divisor"] = align.max_answer_tokens
        if self.verifier:
            settings["functions"] = self.verifier.contents
        if self.asides:
            settings["held by"] = [aside.identity for aside in self.asides], self.config.resources.workers
        return settings

    @property
    def sources(self) -> list[str]:
        return super().sources + (self.verifier.sources if self.verifier else [])

    def check(self) -> None:
        super().check()
        if self.verifier:
            import_module("tiltlab.lm.compat")  # before TRL, which imports bitsandbytes
            from tiltlab.training.online import try_verifier

            try_verifier(self.verifier, self.examples, self.settings)

    def run(self, job: Job, replies: Path) -> None:
        with self.verifier.opened() if self.verifier else nullcontext() as verify:
            super().run(replace(job, verify=verify, held=list(self._gauges(job))), replies)

    def _gauges(self, job: Job) -> Iterator[Gauge]:
        from tiltlab.gauges.gauge import Gauge
        from tiltlab.lm.loading import load_renderer

        for aside in self.asides:
            renderer = load_renderer(job.model, job.template)
            held = [name for name in aside.metrics if metric_of(name) in self.settings.hold]
            yield Gauge.of(renderer, aside.questions(renderer), held)

    @property
    def exports(self) -> dict[int, str]:
        return {update: f"{self.key}-{update}" for update in self.settings.checkpoints}

    @property
    def outputs(self) -> list[str]:
        return [key for update, key in self.exports.items() if update <= (self.until or update)]

    def effort(self, given: Counts) -> tuple[int, float]:
        align, updates, length = self.settings, self.until or self.settings.updates, given[1] / given[0]
        if not align.online:
            return updates, updates * align.batch_size * length * (1 + TRAINING_PASSES)
        episode = length / align.answers + align.max_answer_tokens / 2
        return updates, updates * align.episodes * episode * (4 + 2 * TRAINING_PASSES * align.epochs)
