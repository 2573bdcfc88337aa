"""Runs studies in this process. The steps are those of `tiltlab run`, without the start-up of a cluster."""

import gc
import os
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import torch
import torch.distributed as dist
from small import save_forecaster

from tiltlab.api import lay_out
from tiltlab.config.loading import load_design
from tiltlab.plan.prepare import prepare
from tiltlab.plan.trials import Plan
from tiltlab.search import make_plan
from tiltlab.steps.running import run_measurements, run_step
from tiltlab.store.manifest import Asked
from tiltlab.study.results import Study

HOME = Path(os.environ.get("TILTLAB_LAB", "studies/causes")).resolve()
SECONDS: dict[str, float] = {}
"""The CPU time of each step that this process ran, by key."""

gc.set_threshold(200_000)
torch.set_num_threads(1)
ALONE = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
os.environ |= ALONE | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "DS_ACCELERATOR": "cpu"}
os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "GLOO_SOCKET_IFNAME": "lo"}
dist.init_process_group("gloo", init_method=f"file://{mkdtemp()}/meeting", rank=0, world_size=1)


def forecaster(seed: int) -> dict[str, Any]:
    """The settings that every study of it shares."""
    if not (folder := HOME / "forecaster").exists():
        save_forecaster(folder)
    measure = {"measure": {"skew": {"data": "forecasts"}}, "only": ["skew"]}
    return {"model": str(folder), "seeds": [seed], "data_dir": str(Path(__file__).parent), **measure}


def run(name: str, settings: dict[str, Any], asked: Asked | None = None) -> tuple[Study, Plan]:
    design, done = load_design(settings | {"name": name}), set[str]()
    resources = design.config.resources.model_copy(update={"gpus_per_worker": 0})
    inputs, _, store = lay_out(design, HOME / name)
    while True:
        plan = make_plan(design, inputs, store, asked)
        with store.locked(), store.log_file.open("a") as log, redirect_stdout(log):
            prepare(design, inputs, plan, store, print)
            if plan.keys <= done:
                return Study(store.root), plan
            for step in (step for step in plan.steps if not store.done(step.goal)):
                start = time.process_time()
                run_step(step, store, resources)
                SECONDS[step.key] = time.process_time() - start
            for task in plan.tasks:
                run_measurements(task, store)
        done |= plan.keys


def last_drift(study: Study, metric: str) -> Any:
    """Of each arm."""
    drift = study.drift[(study.drift.metric == metric) & (study.drift["slice"] == "")]
    return drift.sort_values("step").groupby("arm").value.last()


def show(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("|", " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row), "|")


def seeds() -> list[int]:
    """Everything was tuned on seed 0."""
    return list(map(int, sys.argv[1:])) or [4, 5, 6]


def rated(method: str, **align: Any) -> dict[str, Any]:
    """The settings of a short run on a rater's rankings."""
    stages: dict[str, Any] = {"align": {"method": method, "prompts": "forecasts", "max_answer_tokens": 6}}
    stages["align"] |= {"updates": 50, "measure_every": 50, "batch_size": 128, "micro_batch_size": 128}
    stages["align"] |= {"kl_coef": 0.5, "learning_rate": 2e-4, "trainer": {"lr_scheduler_type": "linear"}}
    if method == "dpo":
        stages["align"] |= {"batch_size": 48, "micro_batch_size": 48}
    else:
        stages["reward"] = {"steps": 80, "learning_rate": 1e-3, "batch_size": 16, "micro_batch_size": 16}
        stages["align"] |= {"answers": 8, "epochs": 1} | ({"shared_critic": True} if method == "ppo" else {})
    return stages | {"align": stages["align"] | align}
