"""On a faked platform."""

import os
import runpy
import sys

import pytest

from tiltlab.config.resources import Resources
from tiltlab.runtime import compat
from tiltlab.runtime.cluster import fit_to, node_resources
from tiltlab.runtime.tasks import confine
from tiltlab.store.folder import Store


@pytest.mark.parametrize(("platform", "interface"), [("darwin", "lo0"), ("linux", "lo")])
def test_workers_meet_on_the_platforms_loopback(monkeypatch, platform, interface):
    monkeypatch.setattr(sys, "platform", platform)
    assert runpy.run_path(compat.__file__)["PRIVATE"]["GLOO_SOCKET_IFNAME"] == interface


@pytest.mark.parametrize(
    ("platform", "kind", "gpus"),
    [("darwin", "M4", 0), ("linux", "Intel-GPU-Max-1550", 0), ("linux", "M60", 1)],
)
def test_a_gpu_without_cuda_is_not_used(monkeypatch, platform, kind, gpus):
    node = {"Alive": True, "Resources": {"CPU": 8, "GPU": 1, f"accelerator_type:{kind}": 1}}
    monkeypatch.setattr("ray.nodes", lambda: [node])
    monkeypatch.setattr(sys, "platform", platform)
    resources = fit_to(node_resources(), Resources()).resources
    assert (resources.gpus_per_worker, resources.gpus_per_measurement) == (gpus, gpus)


def test_deepspeed_is_told_its_device_before_any_work(monkeypatch):
    import torch

    monkeypatch.setenv("DS_ACCELERATOR", "mps")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    confine(torch.get_num_threads(), 0)
    assert os.environ["DS_ACCELERATOR"] == "cpu"


def test_what_finder_leaves_is_no_part_of_a_study(tmp_path):
    store = Store(tmp_path)
    (tmp_path / ".DS_Store").touch()
    with store.locked(), store.writing("skew-1") as folder:
        for name in (".DS_Store", "._items.parquet", "notes"):
            (folder / name).write_text("then")
    (folder / ".DS_Store").write_text("and now")
    assert (store.damage(), store.tables("skew-1")) == ({}, {})
