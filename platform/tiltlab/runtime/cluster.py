"""Starts a private Ray on loopback or joins a cluster, and fits a study's needs to it."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from math import floor, inf
from threading import current_thread, main_thread
from typing import Any

from tiltlab.config.resources import Resources
from tiltlab.errors import InputError, refuse_secrets
from tiltlab.patches import environment
from tiltlab.runtime.compat import EVERYWHERE, PRIVATE, QUICK, TOKEN, on_loopback_alone, unclustered
from tiltlab.runtime.guard import guarded

NODE = "ray.io/node-id"
MAX_AUTOMATIC_CPUS = 8

type Node = dict[str, float]
"""What Ray counts on it."""


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Uses the Ray that this process has already joined, if there is one."""
    address = address or os.environ.get("RAY_ADDRESS")
    refuse_secrets({"RAY_ADDRESS": address})  # Ray would print it.
    private = address in (None, "", "local")
    with ExitStack() as stack:
        stack.enter_context(
            environment(EVERYWHERE | (PRIVATE | {"RAY_AUTH_TOKEN": TOKEN} if private else {}))
        )
        import ray

        if not ray.is_initialized():
            marked = stack.enter_context(guarded()) if private else {}
            stack.callback(ray.shutdown)
            on_sigterm = signal.getsignal(signal.SIGTERM)
            if private:
                stack.enter_context(unclustered())
                with on_loopback_alone(), environment(marked):
                    ray.init("local", include_dashboard=False, object_store_memory=2**28, runtime_env=QUICK)
            else:
                try:
                    ray.init(address, runtime_env=QUICK | {"env_vars": EVERYWHERE})
                except ConnectionError as error:
                    raise InputError(f"There is no Ray cluster to join at {address}: {error}") from error
            if current_thread() is main_thread():
                signal.signal(signal.SIGTERM, on_sigterm)  # Ray's handlers abort before our clean-up ends.
        yield


def node_resources() -> list[Node]:
    import ray

    return [_with_cuda_alone(node["Resources"]) for node in ray.nodes() if node["Alive"]]


def _with_cuda_alone(node: Node) -> Node:
    """Ray also counts Apple's and Intel's GPUs, which have neither CUDA nor NCCL."""
    other = sys.platform == "darwin" or any(name.startswith("accelerator_type:Intel") for name in node)
    return node | {"GPU": 0} if other else node


def on_every_node(function: Callable[..., Any], *arguments: Any, seconds: float) -> list[tuple[str, Any]]:
    """Each node's address, with the result or the error."""
    import ray

    task = ray.remote(num_cpus=0, max_retries=0)(function)
    calls = {
        task.options(label_selector={NODE: node["NodeID"]}).remote(*arguments): node["NodeManagerAddress"]
        for node in ray.nodes()
        if node["Alive"]
    }
    ray.wait(list(calls), num_returns=len(calls), timeout=seconds)
    answers = []
    for call, address in calls.items():
        try:
            answers.append((address, ray.get(call, timeout=1)))
        except ray.exceptions.RayError as error:
            answers.append((address, error))
            ray.cancel(call, force=True)
    return answers


@dataclass(frozen=True)
class Fit:
    nodes: list[Node]
    resources: Resources
    """With its blanks filled in."""
    room: int
    """The groups of workers that the nodes hold together."""
    on_one_node: bool
    """Whether a node holds a whole group. Then none is split, which would put the network between its workers."""

    @property
    def at_once(self) -> int:
        """The trials that train together."""
        return self.resources.trials_at_once or self.room


def fit_to(nodes: list[Node], wanted: Resources, jobs: int = 1) -> Fit:
    """Unless told their size, it gives workers few enough CPUs that `jobs` groups run side by side."""
    gpus = wanted.gpus_per_worker
    if gpus is None:
        gpus = 1 if any(node.get("GPU") for node in nodes) else 0

    def workers(cpus: float) -> list[int]:
        return [floor(min(node.get("CPU", 0) / cpus, node.get("GPU", 0) if gpus else inf)) for node in nodes]

    enough = sum(workers(1)) if gpus else jobs * wanted.workers  # No GPU is left idle for want of CPUs.
    shares = (share for share in range(MAX_AUTOMATIC_CPUS, 0, -1) if sum(workers(share)) >= enough)
    cpus = wanted.cpus_per_worker or next(shares, 1)
    if sum(held := workers(cpus)) < wanted.workers:
        raise InputError(
            f"resources: {wanted.workers} workers of {cpus:g} CPU and {gpus} GPU do not fit. "
            f"The cluster has room for {sum(held)}."
        )
    measuring = gpus if wanted.gpus_per_measurement is None else wanted.gpus_per_measurement
    filled = {"gpus_per_worker": gpus, "cpus_per_worker": cpus, "gpus_per_measurement": measuring}
    resources = wanted.model_copy(update=filled)
    if not any(
        node.get("GPU", 0) >= measuring and node.get("CPU", 0) >= resources.cpus_per_measurement
        for node in nodes
    ):
        raise InputError(f"resources: no node has the {measuring:g} GPUs that a measurement asks for.")
    whole = sum(count // wanted.workers for count in held)
    return Fit(nodes, resources, whole or sum(held) // wanted.workers, bool(whole))
