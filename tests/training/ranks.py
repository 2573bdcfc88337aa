"""One rank of a process group: `python ranks.py FOLDER` runs the jobs pickled there, in order."""

import gc
import json
import os
import pickle
import sys
import time
from contextlib import nullcontext
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import PreTrainedModel

from tiltlab.errors import RunError
from tiltlab.patches import replaced
from tiltlab.training import stages
from tiltlab.training.compat import forget_engine
from tiltlab.training.progress import train


def watched_train(trainer):
    """Trains, and notes how the engine holds its state."""
    import deepspeed

    gathered = [0]

    def gather(weights, *args, stock=deepspeed.zero.GatheredParameters, **options):
        weights = [weights] if isinstance(weights, torch.Tensor) else list(weights)
        gathered.append(sum(getattr(weight, "ds_numel", 0) for weight in weights))
        return stock(weights, *args, **options)

    with replaced(deepspeed.zero, "GatheredParameters", gather):
        train(trainer)
    engine = trainer.model_wrapped
    optimizer = engine.optimizer.optimizer if engine.zero_optimization() else engine.optimizer
    moments = [state["exp_avg"] for state in optimizer.state.values() if "exp_avg" in state]
    facts = {
        "engine": type(engine).__name__,
        "device": engine.device.type,
        "stage": engine.zero_optimization_stage(),
        "parameters": sum(getattr(p, "ds_numel", p.numel()) for p in engine.parameters()),
        "held": sum(getattr(p, "ds_tensor", p).numel() for p in engine.parameters()),
        "gathered": max(gathered),
        "cudnn": torch.backends.cuda.cudnn_sdp_enabled(),
        "rates": sorted({group["lr"] for group in optimizer.param_groups}),
        "moments": sum(moment.numel() for moment in moments),
    }
    (Path(trainer.args.output_dir).parent / f"rank{dist.get_rank()}.json").write_text(json.dumps(facts))


stages.train = watched_train
jobs = pickle.loads((Path(sys.argv[1]) / "jobs.pickle").read_bytes())
dist.init_process_group("nccl" if jobs[0][1].resources.gpus_per_worker else "gloo")
for recipe, job, kill_after, fails, verifier in jobs:
    slow = job.history.parent.name == "slow"
    if slow:  # It stands for torch's half hour.
        dist.set_timeout(timedelta(seconds=1))

    def on_export(update, kill_after=kill_after, slow=slow):
        time.sleep(1.5 * slow)
        if update == kill_after:
            os.kill(os.getpid(), 9)

    try:
        with verifier.opened() if verifier else nullcontext() as verify:
            stages.run_stage(recipe, replace(job, on_export=on_export, verify=verify))
        if job.resources.zero_stage == 3:
            left = sum(issubclass(type(one), PreTrainedModel) for one in gc.get_objects())
            job.history.with_name("left").write_text(str(left))
    except RunError as error:
        if not fails:
            raise
        job.history.with_name("error").write_text(str(error))
        forget_engine()
dist.destroy_process_group()
