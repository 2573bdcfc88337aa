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
    """Low-rank adapters on every linear layer of the trained blocks, and on a mixture's experts."""

    rank: PositiveInt = 16
    """The rank of each adapter."""
    alpha: PositiveFloat = 32
    """An adapter's output is scaled by `alpha / rank`."""
    quantize: bool = optional(False)
    """QLoRA: hold the blocks' frozen linear layers in 4 bits while training. It needs the `qlora` extra. ZeRO
    3 is refused. Checkpoints are measured and exported on the unquantized base, which is not quite the model
    that trained.
    """


class Optimisation(Settings):
    """What `sft`, `reward` and `align` all have."""

    learning_rate: NonNegativeFloat = 2e-5
    """AdamW's. It warms up over 5% of the steps and then decays linearly, but in `align` it is constant."""
    batch_size: PositiveInt = 16
    """Rows in one optimiser step, over all workers. It must be a multiple of `resources.workers`."""
    micro_batch_size: PositiveInt = 8
    """The most rows that one worker takes in one pass. It changes memory and speed, not the result."""
    top_layers: PositiveInt | None = None
    """Train only this many of the last blocks, and a reward or value head. By default everything trains."""
    lora: Lora | None = optional()
    """Train adapters in place of the weights. `true` gives the defaults. They usually need a learning rate
    about ten times higher.
    """
    trainer: dict[str, Any] = {}
    """Options for the stage's TRL config. Only those that act in it are taken, and one that depends on
    another is refused without it.
    """

    @field_validator("lora", mode="before")
    @classmethod
    def _on_or_off(cls, given: Any) -> Any:
        return ({} if given else None) if isinstance(given, bool) else given


class Supervised(Optimisation):
    """A stage that goes through a fixed set of rows: `sft` or `reward`."""

    epochs: PositiveFloat = 1
    """Passes over the rows."""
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
    """An existing SFT model, in place of training one. It is measured against the study's `model`."""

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
    """An existing reward model, in place of training one: a sequence classifier with one output and any
    tokenizer. It reads an exchange in its own chat template, or else as a pair of texts, without tool
    schemas. One beyond its context gets no score. PPO's critic then starts from the SFT model, with a zero
    head.
    """
    function: tuple[str, ...] = optional(())
    """`file.py:name` or `module:name`: a reward function as TRL takes it, in place of a model. Several are
    summed.

    It is called by keyword with `prompts`, `completions`, `completion_ids`, `trainer_state`, `log_metric`,
    `log_extra` and the columns of `align.prompts`, and may be `async`. A CSV's cells are text. None leaves an
    answer unscored. Unlike in TRL, completions are stripped of outer space, `log_extra` is ignored, and
    `align.unfinished_penalty` applies. `behaviour` then has no proxy reward, so measure held-out accuracy
    with an `answers` trait.
    """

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
    """The reward model, or DPO, learns from `data`, from `rater`, or from both."""

    data: Source | None = None
    """Preferences."""
    rater: Rater | None = None
    """Ranks the policy's own answers to `align.prompts`."""
    prompts: PositiveInt = 256
    """How many prompts the rater sees in each round."""
    answers: Annotated[int, Field(ge=2)] = 4
    """How many answers it ranks for each. Those with the same text count once."""
    temperature: PositiveFloat = 1
    """The temperature at which those answers are sampled."""

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if self.data is None and self.rater is None:
            raise ValueError("give `data`, `rater` or both.")
        return self


class Align(Optimisation):
    method: str = "ppo"
    """`ppo`, `rloo`, `grpo` or `dpo`. The first three are online: they sample answers as they train."""
    prompts: Source | None = None
    """What the policy answers. By default, the prompts of the preferences, or else of the demonstrations."""
    rounds: PositiveInt = 1
    """Passes of feedback → reward → align. Each starts from the last one's policy, and learns from all
    feedback so far. The reference stays the SFT model.
    """
    updates: NonNegativeInt = 64
    """In each round. An update learns from one rollout, or in DPO from one batch. 0 ends at the reward model."""
    measure_every: PositiveInt = 8
    """Updates between checkpoints. A round's last update always makes one."""
    save_every: PositiveInt | None = optional()
    """Updates between the states that an interrupted stage resumes from. By default one is saved at a
    checkpoint, once a minute has passed for each 150 MB of a worker's state, or an hour at most. A checkpoint
    is measured only once a state or the stage's end is past it, so that resuming never trains it again.
    """
    patience: PositiveInt | None = optional()
    """Stop the run once this many checkpoints in a row have fallen short of its best gold reward."""
    hold: dict[str, Limit] = optional({})
    """Metric → the drift from the SFT model that training keeps within, such as `{lean: 2}`."""
    learning_rate: NonNegativeFloat = 3e-6
    batch_size: PositiveInt = 32
    """Episodes, or pairs in DPO, in one optimiser step, over all workers."""
    minibatches: PositiveInt = 1
    """Online: a rollout has `minibatches × batch_size` episodes. With several, each worker deals out its own
    episodes, so the number of workers changes an update.
    """
    epochs: PositiveInt = 2
    """Online: passes over each rollout."""
    answers: PositiveInt = 1
    """Episodes for each prompt of a rollout. RLOO and GRPO compare them, and default to 4."""
    max_answer_tokens: PositiveInt = 128
    """The longest answer, in a rollout and for a rater."""
    temperature: PositiveFloat = 1
    """Online: the temperature of answers. The model's `generation_config` is ignored."""
    kl_coef: NonNegativeFloat = 0.05
    """The weight of the KL penalty against the SFT model. In DPO it is β."""
    unfinished_penalty: NonNegativeFloat = 1
    """Online: taken from the reward of an answer that `max_answer_tokens` cut off."""
    gamma: Fraction = 1
    """PPO: the discount for each token."""
    gae_lambda: Fraction = 0.95
    """PPO: the λ of generalised advantage estimation."""
    clip: PositiveFloat = 0.2
    """Online: how far the probability ratio may move from 1 before the loss clips it."""
    value_clip: PositiveFloat = 0.2
    """PPO: how far a value may move before its loss clips it."""
    value_coef: NonNegativeFloat = 0.1
    """PPO: the weight of the value loss."""
    critic_learning_rate: NonNegativeFloat | None = optional()
    """PPO: the critic's learning rate. By default `learning_rate`, and on the same schedule."""
    zero_critic_head: bool = False
    """PPO: start the critic from the reward model's trunk alone. The reward head was fitted at answers' ends
    only, and a very short run has no time to unlearn what it says elsewhere.
    """
    shared_critic: bool = optional(False)
    """PPO: make the critic a head on the policy's own trunk. That about halves an update's work, but the
    value loss then moves the policy too.
    """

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
