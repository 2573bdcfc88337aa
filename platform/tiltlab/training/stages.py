"""Runs one stage in a process that belongs to a torch process group."""

import dataclasses
import gc
import json
import re
from math import ceil
from typing import Any

import torch
import torch.distributed as dist
from transformers import Trainer

from tiltlab.config.stages import Align
from tiltlab.errors import InputError, RunError, suggest
from tiltlab.lm.sampling import NotFinite
from tiltlab.products import quick_products
from tiltlab.training.compat import (
    Unaveraged,
    attention_for_any_shape,
    destroy_engines,
    forget_engine,
    join_deepspeed,
)
from tiltlab.training.engine import zero_stage
from tiltlab.training.hold import Hold
from tiltlab.training.job import Job, Recipe
from tiltlab.training.progress import ENDED, end, keep_states, release, steps_per_update, train
from tiltlab.training.saving import export

# These only choose a refusal's words. What is allowed is each recipe's own list.
OUTWARD = re.compile(r"hub_|_hub|trackio|report_to|run_name|project|vllm_server")
RESERVED = frozenset(
    {
        *("output_dir", "seed", "use_cpu", "bf16", "fp16", "deepspeed", "learning_rate", "max_steps"),
        *("num_train_epochs", "per_device_train_batch_size", "gradient_accumulation_steps", "max_length"),
        *("save_strategy", "save_steps", "activation_checkpointing", "gradient_checkpointing"),
        *("beta", "temperature", "num_generations", "num_iterations", "steps_per_generation", "epsilon"),
        *("generation_batch_size", "max_completion_length"),
    }
)


def check_options(recipe: Recipe, block: str, options: dict[str, Any]) -> None:
    """Refuses an option that would not act, before anything trains. A value may be a secret, so none is shown."""
    for key in options:
        if reason := _why_idle(recipe, key, options):
            raise InputError(f"{block}.trainer: {reason}")


def _why_idle(recipe: Recipe, key: str, options: dict[str, Any]) -> str | None:
    if OUTWARD.search(key):
        return f"`{key}` can hold a secret or send data elsewhere. Remove it."
    if key in RESERVED:
        return f"tiltlab sets `{key}` itself. Use the stage's own settings."
    if key not in {field.name for field in dataclasses.fields(recipe.config)}:
        return f"{recipe.config.__name__} has no `{key}`. {suggest(key, recipe.options)}"
    if key not in recipe.options:
        return f"`{key}` is not supported in this stage. Remove it. These are: {', '.join(sorted(recipe.options))}."
    if needs := recipe.options[key]:
        given = options.get(needs.key)
        if not any(value in tuple(needs.values) for value in (given if isinstance(given, list) else [given])):
            choices = ", ".join(sorted(str(value).lower() for value in needs.values if value))
            return f"`{key}` has no effect unless `{needs.key}` is one of: {choices}."
    return None


def trainer_for(recipe: Recipe, job: Job) -> Trainer:
    holds = [Hold(job, gauge) for gauge in job.held]
    trainer = recipe.trainer(job)
    for hold in holds:
        hold.join(trainer)
    if not zero_stage(job):
        trainer.add_callback(Unaveraged(trainer))
    return trainer


@quick_products()
@attention_for_any_shape()
def run_stage(recipe: Recipe, job: Job) -> None:
    """Trains, saves, and leaves the process ready for another stage."""
    join_deepspeed(on_gpu=bool(job.resources.gpus_per_worker))
    job.history.parent.mkdir(parents=True, exist_ok=True)
    if (job.states / ENDED).exists():
        last, cause = json.loads((job.states / ENDED).read_bytes())
        release(job, last)
        if cause:
            raise RunError(cause)
        return
    trainer = trainer_for(recipe, job)
    keep_states(trainer, job)
    try:
        train(trainer)
        if job.output:
            export(trainer, job, job.output)
    except NotFinite as error:
        unit, steps = (
            ("update", steps_per_update(job.settings)) if isinstance(job.settings, Align) else ("step", 1)
        )
        at = ceil(trainer.state.global_step / steps)
        cause = f"Diverged at {unit} {at}. {error} Lower the learning rate."
        if any(update <= at and folder.exists() for update, folder in job.exports.items()):
            end(job, at, cause)
        raise RunError(cause) from error
    dist.barrier()
    destroy_engines(trainer)
    del trainer
    forget_engine()
    gc.collect()
    torch.cuda.empty_cache()
