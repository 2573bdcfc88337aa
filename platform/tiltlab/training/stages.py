"""Runs one stage in a process that belongs to a torch process group."""

import dataclasses
import gc
from typing import Any

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState
from transformers import Trainer
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from trl import DPOConfig, GRPOConfig, RewardConfig, RLOOConfig, SFTConfig

from tiltlab.errors import InputError, suggest
from tiltlab.training.dpo import dpo_trainer
from tiltlab.training.engine import Unaveraged, export, join_deepspeed, zero_stage
from tiltlab.training.groups import Grpo, Rloo
from tiltlab.training.job import Job
from tiltlab.training.ppo import PPOTrainer
from tiltlab.training.progress import keep_states, train
from tiltlab.training.reward import reward_trainer
from tiltlab.training.sft import sft_trainer

STAGES: dict[str, tuple[Any, type]] = {
    "sft": (sft_trainer, SFTConfig),
    "reward": (reward_trainer, RewardConfig),
    "ppo": (PPOTrainer, RLOOConfig),
    "dpo": (dpo_trainer, DPOConfig),
    "rloo": (Rloo, RLOOConfig),
    "grpo": (Grpo, GRPOConfig),
}
"""Its trainer, and the TRL config that its `trainer:` block goes to."""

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


def check_options(stage: str, options: dict[str, Any]) -> None:
    """Refuses a `trainer:` block that TRL would, before anything trains."""
    kind, block = STAGES[stage][1], stage if stage in ("sft", "reward") else "align"
    known = {field.name for field in dataclasses.fields(kind)}
    for key in options:
        if key in RESERVED:
            raise InputError(f"{block}.trainer: tiltlab sets `{key}` itself. Use the stage's own settings.")
        if key not in known:
            raise InputError(f"{block}.trainer: {kind.__name__} has no `{key}`. {suggest(key, known)}")


def trainer_for(stage: str, job: Job) -> Trainer:
    trainer = STAGES[stage][0](job)
    if not zero_stage(job):
        trainer.add_callback(Unaveraged(trainer))
    return trainer


def run_stage(stage: str, job: Job) -> None:
    """Trains, saves, and leaves the process ready for another stage."""
    join_deepspeed(on_gpu=bool(job.resources.gpus_per_worker))
    job.history.parent.mkdir(parents=True, exist_ok=True)
    trainer = trainer_for(stage, job)
    keep_states(trainer, job)
    train(trainer)
    if job.output:
        export(trainer, job.output)
    dist.barrier()
    trainer.model_wrapped.destroy()
    del trainer
    unset_hf_deepspeed_config()
    AcceleratorState._reset_state(reset_partial_state=True)
    gc.collect()
    torch.cuda.empty_cache()
