"""Ray's switches, and the private parts of it that we replace. Ray reads the switches when it is imported."""

import gc
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import gettempdir
from typing import Any
from uuid import uuid4

from tiltlab.patches import replaced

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
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
TOKEN = secrets.token_hex(32)  # One for the process, because Ray reads it only once.
QUICK = {"worker_process_setup_hook": f"{__name__}.collect_seldom"}


def collect_seldom() -> None:
    """At Python's default, the cycle collector takes two fifths of the time to import torch and transformers."""
    gc.set_threshold(200_000)


@contextmanager
def on_loopback_alone() -> Iterator[None]:
    """While Ray starts. Even with the dashboard off, its API server asks cloud metadata addresses who hosts it."""
    from ray._private.node import Node

    with replaced(Node, "start_api_server", lambda *_, **__: None):
        yield


def unclustered() -> Any:
    """For a Ray that was imported before our switches were set."""
    from ray._private import ray_constants

    return replaced(ray_constants, "ENABLE_RAY_CLUSTER", False)


def torch_trainer(*work: Any, backend: str, **options: Any) -> Any:
    import ray
    from ray.train.torch import TorchConfig, TorchTrainer
    from ray.train.torch.config import (
        _set_torch_distributed_env_vars,
        _setup_torch_process_group,
        _TorchBackend,
    )
    from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
    from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback

    class _Trainer(TorchTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            # The cleaner needs a dashboard. Without one it floods the log and looks for other Ray instances.
            # Ray Data's would start a process for each group, to serve no data set.
            unwanted = PlacementGroupCleanerCallback | DatasetsCallback
            return [one for one in super()._create_default_callbacks() if not isinstance(one, unwanted)]

    class _Backend(_TorchBackend):
        def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
            """Workers on one machine meet through a file: torch's TCP store listens on every interface and asks DNS."""
            if len(set(worker_group.execute(lambda: ray.get_runtime_context().get_node_id()))) > 1:
                return super().on_start(worker_group, backend_config)
            worker_group.execute(_set_torch_distributed_env_vars)
            meeting = worker_group.execute_single(0, lambda: f"file://{gettempdir()}/tiltlab-{uuid4().hex}")
            size, backend, timeout = len(worker_group), backend_config.backend, backend_config.timeout_s
            joins = [
                worker_group.execute_single_async(
                    rank, _setup_torch_process_group, backend, rank, size, meeting, timeout
                )
                for rank in range(size)
            ]
            return ray.get(joins)

    class _Config(TorchConfig):
        backend_cls = _Backend

    return _Trainer(*work, torch_config=_Config(backend=backend), **options)
