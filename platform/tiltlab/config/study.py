"""The settings of a study."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from tiltlab.config.base import Settings, Source, optional
from tiltlab.config.budget import Limit
from tiltlab.config.resources import Resources
from tiltlab.config.search import Search
from tiltlab.config.stages import Align, Feedback, Reward, Sft
from tiltlab.config.wandb import Wandb


class Config(Settings):
    """A study trains `model`, or measures `models` as they are."""

    name: str = Field("study", min_length=1, max_length=100)
    """It names the default folder, and the group in W&B. A study in a file takes the file's name."""
    model: str | None = None
    """The model to train: a Hub `id[@revision]`, a folder, or `tiny` for a small random one."""
    models: tuple[str | Annotated[tuple[str, ...], Field(min_length=1)], ...] = Field(
        (), examples=["[base, run]"]
    )
    """Models or runs to measure. The first is the baseline. Several runs after it are arms, and a list of
    runs is one arm's seeds. Seeds pair by position.
    """
    template: Literal["auto", "plain"] = "auto"
    """`auto` is the model's chat template if it has one, and otherwise `plain`. That is the prompt, a line
    break, `Answer: ` and the answer, with no place for tools or reasoning. Templates that take only lists of
    content parts, such as Idefics's, need `plain`.
    """
    max_length: PositiveInt = 1024
    """Training rows with more tokens are left out and counted, never cut."""
    seeds: tuple[Annotated[NonNegativeInt, Field(lt=2**31)], ...] = Field((0,), min_length=1)
    """Each trains every stage anew. A claim about a setting needs several."""
    data_dir: str | None = None
    """Where relative paths are looked up, besides the working directory. By default the study file's folder."""
    sft: Sft | None = None
    """Supervised fine-tuning. Without it, `model` is aligned as it is."""
    feedback: Feedback | None = None
    """The preferences. Without them, `reward.model` or `reward.function`, the study ends after SFT."""
    reward: Reward = Reward()
    """What rewards an online method."""
    align: Align = Align()
    """The alignment stage."""
    arms: dict[str, dict[str, Any]] = {}
    """Name → its settings, by dotted key. The first is the control. Arms may differ in `model`, `template`,
    `max_length` and the training stages.
    """
    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    """Dotted key → values. Every combination runs under every arm, up to 10,000 trials."""
    search: Search | None = optional()
    """Looks for the best checkpoint inside a drift budget."""
    measure: dict[str, dict[str, Any]] = {}
    """An instrument, or the name of a trait → its settings."""
    only: tuple[str, ...] = ()
    """The instruments and traits to run. By default `skew`, `readout`, `truth`, `behaviour` if the study
    aligns, and any other under `measure`. `tiltlab measure` adds the three bundled traits, unless it is given
    a trait. Beside `behaviour`, the bundled `sycophancy` is called `sycophancy_trait`.
    """
    margins: dict[str, PositiveFloat] = {}
    """Headline metric → the smallest change that matters, in place of its default. A metric that names no
    default takes a fifth of the standard deviation between its baseline's items, which is Cohen's small
    effect.
    """
    budget: dict[str, Limit] = {}
    """Headline metric → the drift allowed. The command fails unless each is shown to be inside."""
    forecast: bool = optional(True)
    """Whether to predict each smooth metric's drift before alignment. Left out under ZeRO 3, offload or QLoRA."""
    until: Literal["forecast"] | None = optional()
    """Stop there, before the first alignment update."""
    resources: Resources = Resources()
    """The machines."""
    wandb: Wandb = Wandb()
    """The mirror in Weights & Biases."""

    @property
    def aligns(self) -> bool:
        return bool(self.feedback or self.reward.model or self.reward.function)

    @property
    def verifies(self) -> bool:
        """Whether functions reward the policy."""
        return bool(self.reward.function) and self.align.online

    @property
    def prompts(self) -> Source | None:
        """What the policy answers during alignment."""
        stages = filter(None, [self.feedback, self.sft])
        return self.align.prompts or next((stage.data for stage in stages if stage.data), None)

    @property
    def idle(self) -> dict[str, str]:
        """Each setting that does not act in this study → the setting that makes it so."""
        align, found = self.align, dict[str, str]()

        def rest(block: str, names: Iterable[str], cause: str, when: object) -> None:
            found.update(
                {
                    f"{block}.{name}".lstrip("."): cause
                    for name in names
                    if when and f"{block}.{name}" != cause
                }
            )

        rater = self.feedback and self.feedback.rater
        rest("align", align.unused - ({"max_answer_tokens"} if rater else set()), "align.method", True)
        rest(
            "align", ["clip"], "align.trainer.loss_type", align.trainer.get("loss_type") in ("sapo", "vespo")
        )
        rest("align", ["prompts"], "align.method", not (align.online or rater))
        rest("feedback", ["prompts", "answers", "temperature"], "feedback.rater", not rater)
        rest("sft", ["epochs"], "sft.steps", self.sft and self.sft.steps)
        rest("sft", Sft.model_fields, "sft.model", self.sft and self.sft.model)
        rest("reward", ["epochs"], "reward.steps", self.reward.steps)
        rest("reward", Reward.model_fields, "reward.model", self.reward.model)
        rest("reward", Reward.model_fields, "reward.function", self.reward.function)
        rest("reward", Reward.model_fields, "align.method", not align.online)
        rest("search", ["parallel"], "search.sampler", self.search and self.search.sampler == "random")
        rest(
            "search", ["trials", "sampler", "parallel"], "search.space", self.search and not self.search.space
        )
        rest("", ["max_length"], "models", self.models)
        return found

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if bool(self.model) == bool(self.models):
            raise ValueError("give either `model`, to train it, or `models`, to measure them.")
        if self.models and (self.sft or self.aligns or self.arms or self.sweep):
            raise ValueError("`models` are measured as they are. To train one, give it as `model`.")
        if self.models and len(self.seeds) > 1:
            raise ValueError("`seeds` train a model anew, and `models` are measured as they are.")
        if self.aligns:
            self._check_alignment()
        elif self.model and not self.sft:
            raise ValueError("there is nothing to train: give `sft`, `feedback` or both.")
        elif self.model and (self.align != Align() or self.reward != Reward()):
            raise ValueError(
                "`reward` and `align` need `feedback`, with `data` or a `rater`, or `reward.model`, "
                "or `reward.function`."
            )
        if self.until and not (self.aligns and self.align.updates):
            raise ValueError("a forecast is of alignment, and this study aligns nothing.")
        if self.search and not self.aligns:
            raise ValueError("`search` chooses among aligned checkpoints, and this study aligns nothing.")
        if self.search and self.search.space and (self.arms or self.sweep):
            raise ValueError("`search.space` makes the arms itself. Leave out `arms` and `sweep`.")
        for key, values in (("seeds", self.seeds), ("models", self.models)):
            if len(set(values)) < len(values):
                raise ValueError(f"`{key}` names the same one twice.")
        stages = {"sft": self.sft} | ({"reward": self.reward, "align": self.align} if self.aligns else {})
        for key, stage in stages.items():
            if stage and not getattr(stage, "model", None) and stage.batch_size % self.resources.workers:
                raise ValueError(
                    f"`{key}.batch_size` ({stage.batch_size}) must be a multiple of "
                    f"`resources.workers` ({self.resources.workers})."
                )
            if stage and stage.lora and stage.lora.quantize and self.resources.zero_stage == 3:
                raise ValueError(
                    f"ZeRO 3 cannot shard the 4-bit weights of `{key}.lora.quantize`. Use stage 2."
                )
        return self

    def _check_alignment(self) -> None:
        if not self.prompts:
            raise ValueError("there are no prompts to sample answers to: give `align.prompts`.")
        if not (self.align.online or self.feedback):
            raise ValueError(
                "DPO learns from `feedback`. To use a reward model, give it as `feedback.rater.model`."
            )
        given = "model" if self.reward.model else "function" if self.reward.function else None
        if given and self.feedback and self.feedback.rater and self.align.online:
            raise ValueError(
                f"`reward.{given}` is not trained, so nothing would learn from `feedback.rater`."
            )
        if len(self.reward.function) > 1 and "reward_weights" in self.align.trainer:
            raise ValueError(
                "`reward_weights` weighs the reward against `unfinished_penalty`. Weigh functions in their own code."
            )
