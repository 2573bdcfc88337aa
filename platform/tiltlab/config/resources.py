"""The settings of a study's machines."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from tiltlab.config.base import Settings


class Resources(Settings):
    """Where and how the work runs. Only `precision` changes what is computed."""

    address: str | None = None
    """The Ray cluster to join. By default `RAY_ADDRESS`, or else a private one on this machine."""
    workers: PositiveInt = 1
    """Training processes for each trial."""
    trials_at_once: PositiveInt | None = None
    """By default as many as fit the present nodes. More than that makes an autoscaling cluster grow."""
    gpus_per_worker: Literal[0, 1] | None = None
    """By default 1 if the cluster has GPUs."""
    cpus_per_worker: PositiveFloat | None = None
    """By default a GPU's share of its node's, or else few enough that two jobs run side by side. Up to 8."""
    gpus_per_measurement: NonNegativeFloat | None = None
    """A fraction shares a GPU; 2 or more spread a model over several. By default `gpus_per_worker`."""
    zero_stage: Literal[2, 3] | None = None
    """By default 2, or no sharding where that would only copy gradients about."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """Of training. Measurement is always in fp32."""
    gradient_checkpointing: bool = False
    offload: bool = False
    """Keep the optimiser's state, and under ZeRO 3 the weights too, in the host's memory."""
    keep: Literal["all", "final", "none"] = "all"
    """The weights to keep once nothing in the study needs them. `final` is each stage's last."""

    @property
    def cpus_per_measurement(self) -> float:
        """A worker's, or less where measurements share a GPU."""
        return (self.cpus_per_worker or 1) * min(self.gpus_per_measurement or 1, 1)
