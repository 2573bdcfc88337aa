"""The alignment methods. A new one is a module that holds its `Recipe`, and a line here."""

from dataclasses import dataclass

SAMPLING = (
    "minibatches",
    "epochs",
    "answers",
    "max_answer_tokens",
    "temperature",
    "unfinished_penalty",
    "clip",
)
CRITIC = (
    "gamma",
    "gae_lambda",
    "value_clip",
    "value_coef",
    "critic_learning_rate",
    "zero_critic_head",
    "shared_critic",
)


@dataclass(frozen=True)
class Method:
    recipe: str
    """`module:name`. It is imported only to train, because it brings in torch."""
    reads: tuple[str, ...] = ()
    """The settings under `align` that it reads, of those that some method does not."""
    grouped: bool = False
    """Whether it compares the answers to a prompt."""
    standardises: bool = False
    """Whether it divides their rewards by their spread."""


METHODS = {
    "ppo": Method("tiltlab.training.ppo:PPO", SAMPLING + CRITIC),
    "dpo": Method("tiltlab.training.dpo:DPO"),
    "rloo": Method("tiltlab.training.groups:RLOO", SAMPLING, grouped=True),
    "grpo": Method("tiltlab.training.groups:GRPO", SAMPLING, grouped=True, standardises=True),
}
