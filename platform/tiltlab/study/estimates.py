"""The memory and disk that a plan needs, from the shapes in its models' files."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from math import prod

from safetensors import safe_open

from tiltlab.config.resources import Resources
from tiltlab.config.stages import METHODS
from tiltlab.config.study import Config
from tiltlab.lm.identity import adapter_base, folder_of, is_endpoint
from tiltlab.study.needs import outputs, writers
from tiltlab.study.plan import TRAINED, Plan, Step
from tiltlab.study.retention import kept
from tiltlab.study.store import Store

FP32 = 4
OPTIMISER = 3 * FP32  # a master copy and Adam's two moments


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


def estimate(plan: Plan, config: Config, store: Store) -> Estimate:
    resources = config.resources
    origins = {str(store.weights(key)): step.model for key, step in writers(plan).items()}

    @cache
    def size(location: str) -> Size:
        return size(origins[location]) if location in origins else size_of(location)

    memory, weights, states, staying = [(0.0, 0.0)], 0, 0, kept(plan, config, over=False)
    for step in plan.steps:
        if step.kind not in TRAINED or store.done(step.goal):
            continue
        held, trained = _parameters(step, size(step.model))
        frozen = sum(size(location).whole for location in step.frozen.values())
        samples = step.kind in METHODS and step.settings.online
        memory.append(worker_bytes(held + frozen, trained, held if samples else 0, resources))
        width = FP32 if step.settings.lora else _width(resources)
        unsaved = [key for key in outputs(step) if key in staying and not store.done(key)]
        weights += len(unsaved) * width * size(step.model).whole
        # The last state goes only once the next is whole.
        states = max(states, 2 * (_width(resources) * held + OPTIMISER * trained))
    measured = [
        size(visit.weights.location).whole * (2 if probe.beside else 1)
        for visit in plan.visits
        for probe in visit.probes
        if not store.done(probe.key)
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
    by_block = Counter[int | None]()
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "numpy") as file:
            for name in file.keys():  # noqa: SIM118
                block = re.search(r"\.(\d+)\.", name)
                by_block[int(block[1]) if block else None] += prod(file.get_slice(name).get_shape())
    blocks = sorted(block for block in by_block if block is not None)
    return Size(by_block.total(), tuple(by_block[block] for block in blocks))


def _parameters(step: Step, size: Size) -> tuple[int, int]:
    """Those in its engine, and those that it trains. Adapters are too few to count."""
    settings = step.settings
    copies = 2 if step.kind == "ppo" and not settings.shared_critic else 1
    trained = sum(size.blocks[-settings.top_layers :]) if settings.top_layers else size.whole
    return copies * size.whole, 0 if settings.lora else copies * trained


def _width(resources: Resources) -> int:
    return 2 if resources.precision == "bf16" else FP32
