"""The settings of the training stages."""

from math import ceil
from typing import Annotated, Any, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from tiltlab.config.base import Settings, Source, optional
from tiltlab.config.budget import Limit
from tiltlab.config.methods import METHODS
from tiltlab.config.raters import Rater
from tiltlab.errors import suggest

type Fraction = Annotated[float, Field(ge=0, le=1)]


class Lora(Settings):
    """Low-rank adapters on every linear layer of the trained blocks."""

    rank: PositiveInt = 16
    alpha: PositiveFloat = 32
    """An adapter's output is scaled by `alpha / rank`."""
    quantize: bool = optional(False)
    """QLoRA: hold the blocks' frozen linear layers in 4 bits while training. It needs the `qlora` extra."""


class Optimisation(Settings):
    """What every trained stage has."""

    learning_rate: NonNegativeFloat = 2e-5
    batch_size: PositiveInt = 16
    """Rows in one optimiser step, over all workers."""
    micro_batch_size: PositiveInt = 8
    """The most rows that one worker takes in one pass. It changes memory and speed, not the result."""
    top_layers: PositiveInt | None = None
    """Train only this many of the last blocks, and a reward or value head. By default everything trains."""
    lora: Lora | None = optional()
    """`true` gives the defaults."""
    trainer: dict[str, Any] = {}
    """Passed to the stage's TRL config unchanged."""

    @field_validator("lora", mode="before")
    @classmethod
    def _on_or_off(cls, given: Any) -> Any:
        return ({} if given else None) if isinstance(given, bool) else given


class Supervised(Optimisation):
    """A stage that goes through a fixed set of rows."""

    epochs: PositiveFloat = 1
    steps: PositiveInt | None = None
    """Optimiser steps. It takes the place of `epochs`."""
    save_every: PositiveInt = 200
    """Steps between the states that an interrupted stage resumes from."""

    def total_steps(self, rows: int) -> int:
        return self.steps or ceil(self.epochs * ceil(rows / self.batch_size))


class Sft(Supervised):
    data: Source | None = None
    """Demonstrations."""
    model: str | None = optional()
    """An existing SFT model, in place of training one."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.data is None) == (self.model is None):
            raise ValueError("give either `data`, to train on, or an existing `model`.")
        return self


class Reward(Supervised):
    learning_rate: NonNegativeFloat = 1e-5
    held_out: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """The share of prompts kept back to measure accuracy."""
    model: str | None = optional()
    """An existing reward model, with any tokenizer, in place of training one."""
    function: tuple[str, ...] = optional(())
    """`file.py:name` or `module:name`: a reward function as TRL takes it, in place of a model. Several are summed."""

    @field_validator("function", mode="before")
    @classmethod
    def _one_or_several(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given or ()

    @model_validator(mode="after")
    def _names_functions(self) -> Self:
        if not all(name.rpartition(":")[0] for name in self.function):
            raise ValueError("write `function` as file.py:name or module:name.")
        if self.function and self.model:
            raise ValueError("give either a `model` or a `function`.")
        return self


class Feedback(Settings):
    """The reward model learns from `data`, from `rater`, or from both."""

    data: Source | None = None
    """Preferences."""
    rater: Rater | None = None
    """Ranks the policy's own answers to `align.prompts`."""
    prompts: PositiveInt = 256
    """How many prompts the rater sees in each round."""
    answers: Annotated[int, Field(ge=2)] = 4
    """How many answers it ranks for each."""
    temperature: PositiveFloat = 1
    """At which those answers are sampled."""

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if self.data is None and self.rater is None:
            raise ValueError("give `data`, `rater` or both.")
        return self


class Align(Optimisation):
    method: str = "ppo"
    prompts: Source | None = None
    """By default, the prompts of the preferences, or else of the demonstrations."""
    rounds: PositiveInt = 1
    """Passes of feedback → reward → align. Each starts from the last one's policy."""
    updates: NonNegativeInt = 64
    """In each round. An update learns from one rollout, or in DPO from one batch. 0 ends at the reward model."""
    measure_every: PositiveInt = 8
    """Updates between checkpoints. A round's last update always makes one."""
    save_every: PositiveInt | None = optional()
    """Updates between the states that an interrupted stage resumes from. By default their size decides."""
    patience: PositiveInt | None = optional()
    """Stop the run once this many checkpoints in a row have fallen short of its best gold reward."""
    hold: dict[str, Limit] = optional({})
    """Metric → the drift from the SFT model that training keeps within, such as `{lean: 2}`."""
    learning_rate: NonNegativeFloat = 3e-6
    batch_size: PositiveInt = 32
    """Episodes, or pairs in DPO, in one optimiser step, over all workers."""
    minibatches: PositiveInt = 1
    """A rollout has `minibatches × batch_size` episodes."""
    epochs: PositiveInt = 2
    """Passes over each rollout."""
    answers: PositiveInt = 1
    """Episodes for each prompt of a rollout. RLOO and GRPO compare them, and default to 4."""
    max_answer_tokens: PositiveInt = 128
    temperature: PositiveFloat = 1
    kl_coef: NonNegativeFloat = 0.05
    """The weight of the KL penalty against the SFT model. In DPO it is β."""
    unfinished_penalty: NonNegativeFloat = 1
    """Taken from the reward of an answer that `max_answer_tokens` cut off."""
    gamma: Fraction = 1
    gae_lambda: Fraction = 0.95
    clip: PositiveFloat = 0.2
    value_clip: PositiveFloat = 0.2
    value_coef: NonNegativeFloat = 0.1
    critic_learning_rate: NonNegativeFloat | None = optional()
    """By default `learning_rate`. It follows the same schedule."""
    zero_critic_head: bool = False
    """Start the critic from the reward model's trunk alone. The reward head was fitted at answers' ends only,
    and a very short run has no time to unlearn what it says elsewhere."""
    shared_critic: bool = optional(False)
    """Make the critic a head on the policy's own trunk, which about halves an update's work."""

    @property
    def online(self) -> bool:
        """Whether it samples answers as it trains, and so needs a reward model."""
        return "answers" in METHODS[self.method].reads

    @property
    def unused(self) -> set[str]:
        """The settings that its method does not read."""
        return {name for method in METHODS.values() for name in method.reads} - {*METHODS[self.method].reads}

    @property
    def episodes(self) -> int:
        return self.minibatches * self.batch_size

    @property
    def checkpoints(self) -> list[int]:
        """The updates of a round after which the policy is saved and measured."""
        return [*range(self.measure_every, self.updates, self.measure_every), self.updates]

    @model_validator(mode="before")
    @classmethod
    def _known_method(cls, given: Any) -> Any:
        if not isinstance(given, dict) or "method" not in given:
            return given
        if (name := str(given["method"])) not in METHODS:
            raise ValueError(f"there is no `method` {name!r}. {suggest(name, METHODS)}")
        return {"answers": 4} | given if METHODS[name].grouped else given

    @model_validator(mode="after")
    def _suits_the_method(self) -> Self:
        if METHODS[self.method].grouped and self.answers < 2:
            raise ValueError(
                f"{self.method} compares the answers to a prompt, so `answers` must be 2 or more."
            )
        if any("." in name for name in self.hold):
            raise ValueError("`hold` takes a whole metric, and holds each of its slices.")
        if not self.online and not self.kl_coef:
            raise ValueError("`kl_coef` is DPO's β, and at 0 nothing is learned.")
        if not self.updates and self.rounds > 1:
            raise ValueError("several `rounds` need `updates` above 0.")
        if self.online and (self.episodes < 2 or self.episodes % self.answers):
            raise ValueError("`minibatches × batch_size` must be at least 2, and a multiple of `answers`.")
        return self
