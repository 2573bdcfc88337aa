"""Runs one stage in a process that belongs to a torch process group."""

import dataclasses
import gc
from typing import Any

import torch
import torch.distributed as dist
from transformers import Trainer

from tiltlab.errors import InputError, suggest
from tiltlab.training.compat import Unaveraged, forget_engine, join_deepspeed
from tiltlab.training.engine import export, zero_stage
from tiltlab.training.job import Job, Recipe
from tiltlab.training.progress import keep_states, train

# The plan, the step keys and resuming rely on these, so a `trainer:` block may not set them.
RESERVED = frozenset(
    {
        *("output_dir", "seed", "use_cpu", "bf16", "fp16", "deepspeed", "learning_rate", "max_steps"),
        *("num_train_epochs", "per_device_train_batch_size", "gradient_accumulation_steps", "max_length"),
        *("save_strategy", "save_steps", "save_total_limit", "save_only_model", "report_to", "push_to_hub"),
        *("beta", "temperature", "num_generations", "num_iterations", "steps_per_generation", "epsilon"),
        *("generation_batch_size", "max_completion_length", "top_p", "top_k", "min_p", "use_vllm"),
        *("repetition_penalty", "trust_remote_code", "model_init_kwargs", "chat_template_path"),
    }
)


def check_options(recipe: Recipe, block: str, options: dict[str, Any]) -> None:
    """Refuses a `trainer:` block that TRL would, before anything trains."""
    known = {field.name for field in dataclasses.fields(recipe.config)}
    for key in options:
        if key in RESERVED:
            raise InputError(f"{block}.trainer: tiltlab sets `{key}` itself. Use the stage's own settings.")
        if key not in known:
            raise InputError(
                f"{block}.trainer: {recipe.config.__name__} has no `{key}`. {suggest(key, known)}"
            )


def trainer_for(recipe: Recipe, job: Job) -> Trainer:
    trainer = recipe.trainer(job)
    if not zero_stage(job):
        trainer.add_callback(Unaveraged(trainer))
    return trainer


def run_stage(recipe: Recipe, job: Job) -> None:
    """Trains, saves, and leaves the process ready for another stage."""
    join_deepspeed(on_gpu=bool(job.resources.gpus_per_worker))
    job.history.parent.mkdir(parents=True, exist_ok=True)
    trainer = trainer_for(recipe, job)
    keep_states(trainer, job)
    train(trainer)
    if job.output:
        export(trainer, job.output)
    dist.barrier()
    trainer.model_wrapped.destroy()
    del trainer
    forget_engine()
    gc.collect()
    torch.cuda.empty_cache()
