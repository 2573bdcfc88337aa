"""Refuses, before any work, a study that could only fail or wait for ever."""

from importlib.metadata import version
from math import ceil, inf
from pathlib import Path

from huggingface_hub import hf_hub_download
from rich.filesize import decimal

from tiltlab.config.resources import Resources
from tiltlab.config.study import Config
from tiltlab.errors import InputError, cause_of
from tiltlab.lm.identity import is_endpoint
from tiltlab.plan.estimates import Estimate, estimate
from tiltlab.plan.retention import check_weights_remain
from tiltlab.plan.trials import Plan
from tiltlab.runtime.cluster import Fit, Node, fit_to, node_resources, on_every_node
from tiltlab.store.folder import Store

PATIENCE_SECONDS = 300
SPARE_BYTES = 2**31
"""A guess at what a job takes besides its weights: libraries and activations."""


def check_storage(plan: Plan, config: Config, store: Store) -> None:
    check_weights_remain(plan, store)
    if config.wandb.weights and (store.remote or config.resources.keep == "none"):
        raise InputError(
            "`wandb.weights` needs the weights in a folder: not in S3, nor with `resources.keep=none`."
        )
    if store.remote:
        return
    if (needed := estimate(plan, config, store).weights) > store.free_bytes or store.full:
        raise InputError(
            f"{store} has {decimal(store.free_bytes)} free, and the weights still to be saved take "
            f"{decimal(int(needed))}. Free some space, measure less often, or set `resources.keep`."
        )


def check_cluster(plan: Plan, config: Config, store: Store) -> Fit:
    """Needs Ray to be connected."""
    nodes, need = node_resources(), estimate(plan, config, store.local)
    fit = fit_to(nodes, config.resources, jobs_at_once(plan, need, config.resources, nodes))
    if fit.resources.gpus_per_worker or fit.resources.gpus_per_measurement:
        answers = on_every_node(gpu_bytes, seconds=PATIENCE_SECONDS)
        check_gpus(
            need, fit.resources, [size for _, found in answers if isinstance(found, list) for size in found]
        )
    if len(nodes) == 1:
        return fit
    with store.nonce() as nonce:
        answers = on_every_node(
            node_problems, store, nonce, version("tiltlab"), _sources(plan, store), seconds=PATIENCE_SECONDS
        )
    if problems := [
        f"The node at {address} {problem}"
        for address, found in answers
        for problem in (found if isinstance(found, list) else [f"cannot run tiltlab: {cause_of(found)}"])
    ]:
        raise InputError("\n".join(dict.fromkeys(problems)))
    return fit


def jobs_at_once(plan: Plan, need: Estimate, resources: Resources, nodes: list[Node]) -> int:
    """On CPUs, two jobs do more than one with twice the threads, but they take twice the memory."""
    job = resources.workers * (max(need.worker + need.offloaded, need.measurement) + SPARE_BYTES)
    return 2 if len(plan.tasks) > 1 and 2 * job <= sum(node.get("memory", 0) for node in nodes) else 1


def gpu_bytes() -> list[int]:
    import torch

    return [torch.cuda.get_device_properties(gpu).total_memory for gpu in range(torch.cuda.device_count())]


def check_gpus(need: Estimate, resources: Resources, sizes: list[int]) -> None:
    """Refuses only what the largest GPUs cannot hold even before activations."""
    size = max(sizes, default=inf)
    if (gpus := resources.gpus_per_measurement) and need.measurement > gpus * size:
        raise InputError(
            f"A measurement holds {decimal(int(need.measurement))} of fp32 weights, and has {gpus:g} GPU of "
            f"{decimal(int(size))}. Set `resources.gpus_per_measurement` to {ceil(need.measurement / size)} or more."
        )
    if resources.gpus_per_worker and need.worker > size:
        raise InputError(
            f"A training worker holds {decimal(int(need.worker))} before activations, and has a GPU of "
            f"{decimal(int(size))}. Use more `resources.workers`, `zero_stage: 3`, `offload`, bf16 or LoRA."
        )


def node_problems(store: Store, nonce: str, ours: str, sources: list[str]) -> list[str]:
    problems = [storage_problem(store, nonce), *map(_source_problem, sources)]
    if (theirs := version("tiltlab")) != ours:
        problems.append(f"has tiltlab {theirs}, and this command is {ours}.")
    return list(filter(None, problems))


def storage_problem(store: Store, nonce: str | None = None) -> str | None:
    """`nonce` is one that another node wrote."""
    try:
        if nonce and store.read(nonce) != nonce:
            return f"does not see {store}. Put --out on shared storage, or in S3."
        with store.nonce():
            return None
    except OSError as error:
        return f"cannot write to {store}: {cause_of(error)}"


def _sources(plan: Plan, store: Store) -> list[str]:
    """The models and code from outside the study that its workers will load."""
    found = filter(None, plan.still_needed(store.local))
    return sorted(name for name in found if not (is_endpoint(name) or Path(name).is_relative_to(store.root)))


def _source_problem(source: str) -> str | None:
    if Path(source).is_absolute():
        return None if Path(source).exists() else f"does not see {source}."
    repository, _, revision = source.partition("@")
    try:
        hf_hub_download(repository, "config.json", revision=revision)
    except Exception as error:
        return f"cannot get {source} from the Hub: {cause_of(error)}"
    return None
