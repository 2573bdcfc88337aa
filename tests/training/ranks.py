"""One rank of a process group: `python ranks.py FOLDER` runs the jobs pickled there, in order."""

import json
import os
import pickle
import sys
from dataclasses import replace
from pathlib import Path

import torch.distributed as dist

from tiltlab.errors import RunError
from tiltlab.training import stages
from tiltlab.training.compat import forget_engine
from tiltlab.training.progress import train


def watched_train(trainer):
    """Trains, and notes how the engine holds its state."""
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
        "moments": sum(moment.numel() for moment in moments),
    }
    (Path(trainer.args.output_dir).parent / f"rank{dist.get_rank()}.json").write_text(json.dumps(facts))


stages.train = watched_train
jobs = pickle.loads((Path(sys.argv[1]) / "jobs.pickle").read_bytes())
dist.init_process_group("nccl" if jobs[0][1].resources.gpus_per_worker else "gloo")
for recipe, job, kill_after, fails in jobs:

    def on_export(update, kill_after=kill_after):
        if update == kill_after:
            os.kill(os.getpid(), 9)

    try:
        stages.run_stage(recipe, replace(job, on_export=on_export))
    except RunError as error:
        if not fails:
            raise
        job.history.with_name("error").write_text(str(error))
        forget_engine()
dist.destroy_process_group()
