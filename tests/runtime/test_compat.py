"""These fail when Ray changes a private part that we replace."""

import inspect
import os
from unittest.mock import patch

from tiltlab.patches import environment
from tiltlab.runtime import compat


def test_rays_head_is_kept_from_its_api_server_only_while_it_starts():
    from ray._private.node import Node

    stock = Node.start_api_server
    assert "self.start_api_server(" in inspect.getsource(Node.start_head_processes)
    with compat.on_loopback_alone():
        assert Node.start_api_server is not stock
    assert Node.start_api_server is stock


def test_ray_still_has_the_callbacks_that_we_leave_out():
    from ray.train.torch import TorchTrainer

    source = inspect.getsource(TorchTrainer._create_default_callbacks)
    assert "PlacementGroupCleanerCallback" in source and "DatasetsCallback" in source


def test_what_a_trainer_switched_on_does_not_reach_the_next_work():
    import torch
    from transformers import enable_full_determinism
    from transformers.utils import enable_tf32

    with patch.dict(os.environ):
        enable_tf32(True)
        enable_full_determinism(0)
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    compat.reset_kernels()
    assert torch.backends.cuda.matmul.fp32_precision == "ieee"
    assert not torch.are_deterministic_algorithms_enabled()
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_switches_are_put_back(monkeypatch):
    monkeypatch.setenv("TILTLAB_OLD", "theirs")
    with environment({"TILTLAB_OLD": "ours", "TILTLAB_NEW": "ours"}):
        assert os.environ["TILTLAB_OLD"] == os.environ["TILTLAB_NEW"] == "ours"
    assert (os.environ["TILTLAB_OLD"], os.environ.get("TILTLAB_NEW")) == ("theirs", None)
