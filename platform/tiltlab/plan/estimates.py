"""The memory, disk and time that a plan needs, from the shapes in its models' files."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from math import prod

from tiltlab.config.resources import Resources
from tiltlab.config.stages import Optimisation
from tiltlab.config.study import Config
from tiltlab.lm.identity import adapter_base, folder_of, is_endpoint, weight_shapes
from tiltlab.plan.progress import Work
from tiltlab.plan.retention import kept
from tiltlab.plan.trials import Plan
from tiltlab.steps.base import Step
from tiltlab.steps.training import Training
from tiltlab.store.folder import Store

FP32 = 4
OPTIMISER = 3 * FP32  # a master copy and Adam's two moments
NF4 = 0.52  # four bits, and a share of a scale
CORE_FLOPS = 50e9
GPU_FLOPS = 20e12
"""A guess, for a data-centre card in fp32."""
SECONDS_TO_START = 30


@dataclass(frozen=True)
class Estimate:
    """In bytes, for the work that is left. Activations come on top of the memory."""

    worker: float
    """On the device of one training worker."""
    offloaded: float
    """In the host's memory, for one training worker."""
    measurement: float
    weights: float
    """On disk, of the models that are kept."""
    states: float
    """On disk, for each trial under way."""


@dataclass(frozen=True)
class Size:
    """In parameters."""

    whole: int
    blocks: tuple[int, ...] = ()
    adapters: tuple[int, ...] = ()
    """Of rank 1, for each block."""

    def trained(self, settings: Optimisation) -> int:
        top = -(settings.top_layers or 0)
        if settings.lora:
            return settings.lora.rank * sum(self.adapters[top:])
        return sum(self.blocks[top:]) if top else self.whole


def seconds(work: list[Work], plan: Plan, store: Store, flops: float) -> float:
    """For what is left, on one device. A forward pass takes two operations for each parameter and token."""
    size = _sizes(plan, store)
    left = [(part, 1 - part.steps_done(store) / part.steps) for part in work if not store.done(part.goal)]
    operations = sum(2 * size(part.model).whole * part.cost * share for part, share in left)
    return SECONDS_TO_START * bool(left) + operations / flops


def _sizes(plan: Plan, store: Store) -> Callable[[str], Size]:
    """By location. Weights that are yet to be trained are as large as those they start from."""
    origins = {str(store.weights(key)): step.start.location for key, step in plan.writers.items()}

    @cache
    def size(location: str) -> Size:
        return size(origins[location]) if location in origins else size_of(location)

    return size


def estimate(plan: Plan, config: Config, store: Store) -> Estimate:
    resources, size = config.resources, _sizes(plan, store)
    memory, weights, states, shared = [(0.0, 0.0)], 0, 0, 0
    staying, writers, width = kept(plan, config, over=False), plan.writers, _width(resources)

    def saved(step: Step) -> int:
        """An adapter holds the one that it started from."""
        before = writers.get(step.start.step or "")
        earlier = saved(before) if before and before.settings.lora and step.settings.lora else 0
        return earlier + size(step.start.location).trained(step.settings)

    for step in plan.steps:
        if not isinstance(step, Training) or store.done(step.goal):
            continue
        model, (copies, gathered) = size(step.start.location), step.copies
        trained = copies * model.trained(step.settings)
        held = copies * model.whole + sum(size(weights.location).whole for weights in step.frozen.values())
        if step.settings.lora and step.settings.lora.quantize:
            held -= int((copies + ("reference" in step.frozen)) * sum(model.blocks) * (1 - NF4 / width))
        memory.append(worker_bytes(held, trained, gathered * model.whole, resources))
        unsaved = [key for key in step.outputs if key in staying and not store.done(key)]
        weights += len(unsaved) * width * saved(step)
        if unsaved and not step.settings.lora:
            shared = max(shared, width * (model.whole - saved(step)))
        states = max(states, 2 * (width + OPTIMISER) * trained)  # The last goes only once the next is whole.
    weights += max(0, shared - sum(file.stat().st_size for file in store.shared.glob("*.safetensors")))
    measured = [
        size(task.weights.location).whole * (1 + bool(step.companions))
        for task, step in plan.unmeasured(store)
    ]
    return Estimate(*max(memory), FP32 * max(measured, default=0), weights, states)


def worker_bytes(held: int, trained: int, gathered: int, resources: Resources) -> tuple[float, float]:
    """On the device and on the host. ZeRO 2 shards gradients and the optimiser; ZeRO 3 also the weights."""
    width = _width(resources)
    shard = (width + OPTIMISER) * trained / resources.workers
    whole = width * held
    if resources.zero_stage == 3:
        shard, whole = shard + whole / resources.workers, width * gathered
    return (whole, shard) if resources.offload else (whole + shard, 0)


def size_of(location: str) -> Size:
    """An endpoint counts as nothing, and so does the tiny model before it is made."""
    if is_endpoint(location):
        return Size(0)
    folder = folder_of(location)
    if base := adapter_base(folder):
        return size_of(base)
    by_block, sides = Counter[int | None](), Counter[int | None]()
    for name, shape in weight_shapes(folder).items():
        block = int(found[1]) if (found := re.search(r"\.(\d+)\.", name)) else None
        by_block[block] += prod(shape)
        sides[block] += prod(shape[:-2]) * sum(shape[-2:]) * (len(shape) > 1)
    blocks = sorted(block for block in by_block if block is not None)
    return Size(by_block.total(), *(tuple(counts[block] for block in blocks) for counts in (by_block, sides)))


def _width(resources: Resources) -> int:
    return 2 if resources.precision == "bf16" else FP32
