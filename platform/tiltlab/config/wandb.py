"""The `wandb:` block of a study."""

from typing import Literal

from pydantic import field_validator

from tiltlab.config.base import Settings

RESERVED = "/\\#?%:"


class Wandb(Settings):
    """Where a study is mirrored in Weights & Biases."""

    project: str | None = None
    """The project of the runs and the report. By default `WANDB_PROJECT`, or else `tiltlab`."""
    entity: str | None = None
    """The user or team that owns the project. By default `WANDB_ENTITY`, or else the account's own."""
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """`auto` follows `WANDB_MODE`, or else is online when you are logged in and offline when not."""
    weights: bool = False
    """Also upload each run's last model, or under LoRA its adapter. It is refused for a study in S3."""

    @field_validator("project", "entity")
    @classmethod
    def _accepted_by_wandb(cls, name: str | None) -> str | None:
        if name is not None and (not 0 < len(name.strip()) <= 128 or set(name) & set(RESERVED)):
            raise ValueError(f"W&B takes 1 to 128 characters, and none of {' '.join(RESERVED)}")
        return name
