"""The settings of a study's machines."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from tiltlab.config.base import Settings


class Resources(Settings):
    """Where and how the work runs. Only `precision` changes what is computed."""

    address: str | None = None
    """The Ray cluster to join. By default `RAY_ADDRESS`, or else a private one on this machine."""
    workers: PositiveInt = 1
    """Training processes for each trial. They are kept on one node if any node can hold them."""
    trials_at_once: PositiveInt | None = None
    """By default as many as fit the present nodes. More than that makes an autoscaling cluster grow."""
    gpus_per_worker: Literal[0, 1] | None = None
    """By default 1 if the cluster has GPUs."""
    cpus_per_worker: PositiveFloat | None = None
    """For a worker, and for a measurement. By default a GPU's share of its node's, or else few enough that
    two jobs run side by side. Up to 8.
    """
    gpus_per_measurement: NonNegativeFloat | None = None
    """A fraction shares a GPU; 2 or more spread a model over several. By default `gpus_per_worker`. A batch
    that does not fit is halved.
    """
    zero_stage: Literal[2, 3] | None = None
    """DeepSpeed's ZeRO stage: 2 shards gradients and the optimiser, and 3 also the weights, although each
    worker gathers the policy to sample. By default 2, or no sharding for one fp32 worker without `offload`.
    """
    precision: Literal["fp32", "bf16"] = "fp32"
    """The precision of training. The optimiser and measurement are always in fp32."""
    gradient_checkpointing: bool = False
    """Compute activations again in the backward pass, to save memory."""
    offload: bool = False
    """Keep the optimiser's state, and under ZeRO 3 the weights too, in the host's memory."""
    keep: Literal["all", "final", "none"] = "all"
    """The weights to keep once nothing in the study needs them. `final` is each stage's last, and the gold
    peak under `align.patience`. Readings are never deleted, nor is a search's choice, the base of a kept
    adapter, or what unfinished work needs.

    A later command that needs deleted weights is refused. They are not trained again, because on GPUs that
    would not give the model that was measured.
    """

    @property
    def cpus_per_measurement(self) -> float:
        """A worker's, or less where measurements share a GPU."""
        return (self.cpus_per_worker or 1) * min(self.gpus_per_measurement or 1, 1)
