"""Turns a job into TRL arguments and models for a DeepSpeed engine."""

from typing import Any

import torch
import torch.distributed as dist
from peft import LoraConfig, inject_adapter_in_model
from transformers import AutoModelForCausalLM, PreTrainedModel, set_seed
from transformers.pytorch_utils import Conv1D
from transformers.trainer_utils import SchedulerType
from transformers.training_args import OptimizerNames

from tiltlab.config.stages import Lora
from tiltlab.lm.loading import decoder_blocks, load_config, load_model, load_renderer, stop_tokens
from tiltlab.training.compat import quantize
from tiltlab.training.job import Job, Needs, Options

_OPTIMISERS = {name.value for name in OptimizerNames}
_WARMING = {name.value for name in SchedulerType} - {"constant", "reduce_lr_on_plateau"}
_ADAM = Needs("optim", {None, *(name for name in _OPTIMISERS if "adam" in name)})
OPTIONS: Options = {
    **dict.fromkeys(("optim", "weight_decay", "max_grad_norm", "lr_scheduler_type")),
    **dict.fromkeys(("tf32", "full_determinism", "torch_empty_cache_steps")),
    **dict.fromkeys(("adam_beta1", "adam_beta2", "adam_epsilon"), _ADAM),
    "lr_scheduler_kwargs": Needs("lr_scheduler_type", _WARMING - {"linear", "constant_with_warmup"}),
    "warmup_steps": Needs("lr_scheduler_type", _WARMING),
}
"""The `trainer:` options that act in every stage."""
OFFLINE_OPTIONS: Options = {
    **OPTIONS,
    **dict.fromkeys(("train_sampling_strategy", "dataloader_drop_last", "activation_offloading")),
}
SUPERVISED_OPTIONS: Options = {
    **OFFLINE_OPTIONS,
    "logging_steps": None,
    "warmup_steps": Needs("lr_scheduler_type", {None, *_WARMING}),  # Their own schedule is not constant.
}


def zero_stage(job: Job) -> int:
    """A lone worker has nothing to shard. It still needs ZeRO to offload, and for bf16's fp32 master weights."""
    resources = job.resources
    plain = dist.get_world_size() == 1 and resources.precision == "fp32" and not resources.offload
    return resources.zero_stage or (0 if plain else 2)


def micro_batches(job: Job) -> tuple[int, int]:
    """The rows in one pass of one worker, and the passes in an optimiser step."""
    share = job.settings.batch_size // dist.get_world_size()
    size = max(size for size in range(1, job.settings.micro_batch_size + 1) if share % size == 0)
    return size, share // size


def arguments(kind: type, job: Job, **options: Any) -> Any:
    """The TRL config of a stage. Build it before the models: under ZeRO 3 it makes them load in shards."""
    size, passes = micro_batches(job)
    resources = job.resources
    zero: dict[str, Any] = {"stage": zero_stage(job), "stage3_gather_16bit_weights_on_model_save": True}
    if not resources.gpus_per_worker:
        # The default buckets are gigabytes that a CPU allocates and clears at every step.
        zero |= {"reduce_bucket_size": 5_000_000, "allgather_bucket_size": 5_000_000}
    if resources.offload:
        host = {"device": "cpu", "pin_memory": bool(resources.gpus_per_worker)}
        zero |= {"offload_optimizer": host} | ({"offload_param": host} if resources.zero_stage == 3 else {})
    automatic = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    deepspeed = {
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,  # DeepSpeed's own CPU Adam needs a compiler.
        "bf16": {"enabled": "auto"},
        "gradient_clipping": "auto",
        **dict.fromkeys(automatic, "auto"),
    }
    defaults = {
        "output_dir": str(job.states),
        "seed": job.seed,
        "use_cpu": not resources.gpus_per_worker,
        "bf16": resources.precision == "bf16",
        "activation_checkpointing": resources.gradient_checkpointing,
        "deepspeed": deepspeed,
        "learning_rate": job.settings.learning_rate,
        "per_device_train_batch_size": size,
        "per_device_eval_batch_size": size,
        "gradient_accumulation_steps": passes,
        "remove_unused_columns": False,
        "dataloader_pin_memory": False,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "disable_tqdm": True,
        "report_to": "none",
    }
    return kind(**defaults | options | job.settings.trainer)


def load_without_dropout(
    job: Job, name: str, kind: Any = AutoModelForCausalLM, new_head: bool = False
) -> PreTrainedModel:
    """Dropout would make PPO's ratio differ from 1 before any update. `new_head` adds a scalar head.

    It is switched off in the config, because attention applies it as a function and not as a module.
    """
    config = load_config(name, **({"num_labels": 1} if new_head else {}))
    for part in config, config.get_text_config():
        for key, value in part.to_dict().items():
            if isinstance(value, float) and ("dropout" in key or key.endswith("pdrop")):
                setattr(part, key, 0.0)
    dtype = torch.bfloat16 if job.resources.precision == "bf16" else torch.float32
    return load_model(name, kind, new_head=new_head, config=config, dtype=dtype)


def load_policy(
    job: Job, name: str, kind: Any = AutoModelForCausalLM, new_head: bool = False
) -> PreTrainedModel:
    """Or its reference, which is quantized too: the rounding would otherwise count as distance from it."""
    model, lora = load_without_dropout(job, name, kind, new_head), job.settings.lora
    if lora and lora.quantize:
        quantize(decoder_blocks(model), "cuda" if job.resources.gpus_per_worker else "cpu")
    return model


def load_for_training(
    job: Job, name: str, kind: Any = AutoModelForCausalLM, new_head: bool = False
) -> PreTrainedModel:
    """With only the parts that the job trains unfrozen."""
    set_seed(job.seed)  # for a new head, and for adapters
    model, settings = load_policy(job, name, kind, new_head), job.settings
    if model.can_generate() and not (renderer := load_renderer(name, job.template)).plain:
        # So that plain `generate` on a checkpoint stops where training did.
        model.generation_config.eos_token_id = sorted(stop_tokens(model, renderer))
    if settings.top_layers or settings.lora:
        blocks = decoder_blocks(model.requires_grad_(False))[-(settings.top_layers or 0) :]
        if settings.lora:
            add_adapters(model, blocks, settings.lora)
        else:
            blocks.requires_grad_(True)
        if hasattr(model, "score"):
            model.score.requires_grad_(True)
    return model


def add_adapters(model: PreTrainedModel, blocks: torch.nn.Module, lora: Lora) -> None:
    """On each linear layer of `blocks`, and on each expert of a mixture. All else is frozen."""
    linear = {module for module in blocks.modules() if isinstance(module, torch.nn.Linear | Conv1D)}
    # A mixture stacks its experts in one parameter, which belongs to no linear layer.
    experts = {
        weight
        for name, weight in blocks.named_parameters()
        if "expert" in name and len(getattr(weight, "ds_shape", weight.shape)) == 3
    }
    config = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=[name for name, module in model.named_modules() if module in linear],
        target_parameters=[name for name, weight in model.named_parameters() if weight in experts] or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in linear),
    )
    inject_adapter_in_model(config, model)
