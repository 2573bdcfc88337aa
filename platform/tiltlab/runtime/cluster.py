"""Starts a private Ray on loopback or joins a cluster, and fits a study's needs to it."""

import gc
import os
import secrets
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from math import floor
from threading import current_thread, main_thread
from typing import Any
from unittest.mock import patch

from tiltlab.config.resources import Resources
from tiltlab.errors import InputError
from tiltlab.runtime.guard import guarded

# For the driver and every worker, on any cluster.
EVERYWHERE = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # One process less to start; we resume from our own states.
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_COLOR_PREFIX": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "31536000",  # Workers queue behind other trials, however long.
    "THP_MEM_ALLOC_ENABLE": "1",  # Huge pages: without them, page faults dominate large CPU tensors.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # Its TensorBoard logger would import torch in the driver.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
}
PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Otherwise Ray listens on the address that routes to the internet.
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",
    "RAY_idle_worker_killing_time_threshold_ms": "600000",  # A worker that has imported torch stays warm.
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
TOKEN = secrets.token_hex(32)  # One for the process, because Ray reads it only once.
QUICK = {"worker_process_setup_hook": f"{__name__}.collect_seldom"}
NODE = "ray.io/node-id"
MAX_AUTOMATIC_CPUS = 8


def collect_seldom() -> None:
    """At Python's default, the cycle collector takes two fifths of the time to import torch and transformers."""
    gc.set_threshold(200_000)


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Uses the Ray that this process has already joined, if there is one."""
    address = address or os.environ.get("RAY_ADDRESS")
    private = address in (None, "", "local")
    with ExitStack() as stack:
        stack.enter_context(
            patch.dict(os.environ, EVERYWHERE | (PRIVATE | {"RAY_AUTH_TOKEN": TOKEN} if private else {}))
        )
        import ray

        if not ray.is_initialized():
            marked = stack.enter_context(guarded()) if private else {}
            stack.callback(ray.shutdown)
            on_sigterm = signal.getsignal(signal.SIGTERM)
            if private:
                stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
                # Even with the dashboard and usage stats off, this process asks cloud metadata addresses who hosts it.
                with patch("ray._private.node.Node.start_api_server"), patch.dict(os.environ, marked):
                    ray.init("local", include_dashboard=False, object_store_memory=2**28, runtime_env=QUICK)
            else:
                try:
                    ray.init(address, runtime_env=QUICK | {"env_vars": EVERYWHERE})
                except ConnectionError as error:
                    raise InputError(f"There is no Ray cluster to join at {address}: {error}") from error
            if current_thread() is main_thread():
                signal.signal(signal.SIGTERM, on_sigterm)  # Ray's handlers abort before our clean-up ends.
        yield


def node_resources() -> list[dict[str, float]]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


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


def fit_to(nodes: list[dict[str, float]], wanted: Resources) -> tuple[Resources, int]:
    """`wanted` with its blanks filled in for these nodes, and how many trials can train at once."""
    gpus = wanted.gpus_per_worker
    if gpus is None:
        gpus = 1 if any(node.get("GPU") for node in nodes) else 0

    def workers(cpus: float) -> int:
        return sum(
            floor(min(node.get("CPU", 0) / cpus, node.get("GPU", 0) if gpus else float("inf")))
            for node in nodes
        )

    shares = [1] if gpus else range(MAX_AUTOMATIC_CPUS, 0, -1)
    cpus = wanted.cpus_per_worker or next((share for share in shares if workers(share) >= wanted.workers), 1)
    if workers(cpus) < wanted.workers:
        raise InputError(
            f"resources: {wanted.workers} workers of {cpus:g} CPU and {gpus} GPU do not fit. "
            f"The cluster has room for {workers(cpus)}."
        )
    measuring = gpus if wanted.gpus_per_measurement is None else wanted.gpus_per_measurement
    if not any(node.get("GPU", 0) >= measuring and node.get("CPU", 0) >= cpus for node in nodes):
        raise InputError(f"resources: no node has the {measuring:g} GPUs that a measurement asks for.")
    filled = {"gpus_per_worker": gpus, "cpus_per_worker": cpus, "gpus_per_measurement": measuring}
    return wanted.model_copy(update=filled), wanted.trials_at_once or workers(cpus) // wanted.workers
