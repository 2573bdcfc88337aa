"""The switches of Ray and of a worker's torch, and the private parts of Ray that we replace.

Ray reads its switches when it is imported.
"""

import gc
import secrets
import sys
from collections.abc import Callable, Iterator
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
    # glibc would hand a step's activations back to the system, and fault them in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "MALLOC_TOP_PAD_": str(2**28),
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


def reset_kernels() -> None:
    """A trainer's `tf32` and `full_determinism` stay with its process, and would change the next work's numbers.

    cuDNN's attention is compiled anew for each shape, and hardly two prefix trees have the same.
    """
    import torch

    torch.backends.fp32_precision = "ieee"  # type: ignore[attr-defined]
    torch.backends.cudnn.deterministic = False
    torch.use_deterministic_algorithms(False)
    torch.backends.cuda.enable_cudnn_sdp(False)


def lost_a_peer(error: Exception) -> bool:
    """gloo reports it as a plain RuntimeError. If Ray has already ended the group, any error can follow."""
    import torch.distributed as dist

    return not dist.is_initialized() or isinstance(error, dist.DistError) or "gloo/transport" in str(error)


def torch_trainer(work: Callable[[], None], backend: str, **options: Any) -> Any:
    """As Ray's TorchTrainer, which would import torch here and in each group's controller, at 5 s a time."""
    import ray
    from ray.train.backend import Backend, BackendConfig
    from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
    from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    class _Trainer(DataParallelTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            # The cleaner needs a dashboard. Without one it floods the log and looks for other Ray instances.
            # Ray Data's would start a process for each group, to serve no data set.
            unwanted = PlacementGroupCleanerCallback | DatasetsCallback
            return [one for one in super()._create_default_callbacks() if not isinstance(one, unwanted)]

    class _Backend(Backend):
        share_cuda_visible_devices = True

        def on_start(self, worker_group: Any, _: Any) -> None:
            nodes = set(worker_group.execute(lambda: ray.get_runtime_context().get_node_id()))
            worker_group.execute(_join, backend, worker_group.execute_single(0, _meeting, len(nodes)))

    class _Config(BackendConfig):
        backend_cls = _Backend

    def on_its_device() -> None:
        from ray.train.torch import TorchConfig

        with TorchConfig().train_func_context():
            work()

    return _Trainer(on_its_device, backend_config=_Config(), **options)


def _meeting(nodes: int) -> str:
    """Workers on one machine meet through a file: torch's TCP store listens on every interface and asks DNS."""
    from ray._common.network_utils import build_address
    from ray.train._internal.utils import get_address_and_port

    if nodes == 1:
        return f"file://{gettempdir()}/tiltlab-{uuid4().hex}"
    return f"tcp://{build_address(*get_address_and_port())}"


def _join(backend: str, meeting: str) -> None:
    from ray.train import get_context
    from ray.train.torch.config import _set_torch_distributed_env_vars, _setup_torch_process_group

    _set_torch_distributed_env_vars()
    _setup_torch_process_group(
        backend, get_context().get_world_rank(), get_context().get_world_size(), meeting
    )


@contextmanager
def leaving_no_reservations() -> Iterator[None]:
    """A group of workers that is ended as it starts keeps its devices until this process exits."""
    import ray
    from ray.util.placement_group import PlacementGroup

    before, job = set(ray.util.placement_group_table()), ray.get_runtime_context().get_job_id()
    try:
        yield
    finally:
        for name, about in ray.util.placement_group_table().items():
            if name not in before and name.endswith(job) and about["state"] != "REMOVED":
                ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(name)))
