"""`python two_nodes.py OUT SETTINGS`: a study on two Ray nodes on loopback, with kills on the way.

Each node has its own working directory and cache. What the script saw goes to seen.json.
"""

import json
import os
import sys
import threading
import time
import traceback
from _thread import interrupt_main
from collections import defaultdict
from contextlib import chdir, suppress
from pathlib import Path
from unittest.mock import patch

import psutil

from tiltlab.runtime.compat import EVERYWHERE, PRIVATE, QUICK, TOKEN

os.environ |= EVERYWHERE | PRIVATE | {"RAY_AUTH_TOKEN": TOKEN}

import ray
from ray.cluster_utils import Cluster

import tiltlab
from tiltlab.config.loading import load_design
from tiltlab.errors import InputError, RunError
from tiltlab.plan.trials import Plan
from tiltlab.runtime.preflight import check_cluster
from tiltlab.store.folder import Store

home, cluster, seen = Path.cwd(), Cluster(), {"kills": []}
raylets = defaultdict(set)


def add_node(folder):
    folder.mkdir(exist_ok=True)
    with (
        patch("ray._private.node.Node.start_api_server"),  # That process would ask cloud metadata addresses.
        patch.dict(os.environ, XDG_CACHE_HOME=str(folder / "cache")),
        chdir(folder),
    ):
        return cluster.add_node(num_cpus=1, object_store_memory=2**27, include_dashboard=False)


def running(title):
    found = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if child.name().startswith(f"ray::{title}"):
                raylets[title].add(child.ppid())
                found.append(child)
    return found


def watch_measurements():
    while True:
        if (tasks := running("measure")) and "measurement" not in seen["kills"]:
            tasks[0].kill()
            seen["kills"].append("measurement")
        time.sleep(0.5)


def await_checkpoint(name):
    places = ["out", "cache/tiltlab/*/worker", "*/cache/tiltlab/*/worker"]
    while not (found := [folder for place in places for folder in home.glob(f"{place}/steps/{name}/DONE")]):
        time.sleep(0.05)
    stage = found[0].parent.with_name(found[0].parent.name.rpartition("-")[0])
    seen["first_update"] = json.loads((stage / "history.jsonl").read_text().partition("\n")[0])


def kill_a_node():
    await_checkpoint("ppo-*-2")
    running("RayTrainWorker")
    seen["training_nodes"] = len(raylets["RayTrainWorker"])
    cluster.remove_node(second, allow_graceful=False)
    seen["kills"].append("node")
    with patch("ray._private.node.Node._register_shutdown_hooks"):  # Only the main thread may set those.
        add_node(home / "third")
    threading.Event().wait()  # A node ends with the thread that started it.


try:
    add_node(home)
    second = add_node(home / "second")
    ray.init(cluster.address, runtime_env=QUICK)
    try:
        check_cluster(Plan([]), load_design("smoke", []).config, Store(Path("unshared")))
    except InputError as error:
        seen["unshared"] = str(error)
    threading.excepthook = lambda crash: (traceback.print_exception(crash.exc_value), interrupt_main())
    for fault in (watch_measurements, kill_a_node):
        threading.Thread(target=fault, daemon=True).start()
    try:
        tiltlab.run("smoke", json.loads(sys.argv[2]), out=sys.argv[1])
    except RunError as error:
        seen["error"] = str(error)
    deadline = time.monotonic() + 30
    while ray.available_resources().get("CPU") != 2 and time.monotonic() < deadline:
        time.sleep(0.2)
    seen |= {"free": ray.available_resources().get("CPU"), "measuring_nodes": len(raylets["measure"])}
finally:
    ray.shutdown()
    cluster.shutdown()
(home / "seen.json").write_text(json.dumps(seen))
