"""What this layer patches in TRL, DeepSpeed, PEFT and accelerate, and the switches that it sets for a worker."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partialmethod
from typing import Any

import numpy as np
import torch
from accelerate.state import AcceleratorState
from transformers import PreTrainedModel, Trainer, TrainerCallback
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from tiltlab.lm.compat import rope_limit
from tiltlab.lm.tree import Batch, can_branch, grow
from tiltlab.patches import environment, replaced
from tiltlab.training.encoding import IGNORED

# A call with any other argument, such as one for packed rows or router logits, goes to TRL as it is.
NEEDED = {"input_ids", "attention_mask", "labels", "fused_lm_head"}
ALLOWED = NEEDED | {"use_cache"}
PATIENCE = timedelta(hours=12)
"""Workers wait for the one that writes or uploads. torch would end them after 10 or 30 minutes."""


def join_deepspeed(on_gpu: bool) -> None:
    """Call once the process group exists, and before any model loads."""
    os.environ["DS_ACCELERATOR"] = "cuda" if on_gpu else "cpu"
    import deepspeed

    # Otherwise the first CPU run compiles a shared-memory op, and fails without a compiler.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("nccl" if on_gpu else "gloo")
    torch.distributed.set_timeout(PATIENCE)


def forget_engine() -> None:
    """transformers and accelerate keep a stage's DeepSpeed config in globals, where the next would find it."""
    unset_hf_deepspeed_config()
    AcceleratorState._reset_state(reset_partial_state=True)


@contextmanager
def data_only_loading() -> Iterator[None]:
    """DeepSpeed asks for full unpickling, which would run whatever a state's author put there."""
    from deepspeed.runtime.fp16.loss_scaler import LossScaler
    from deepspeed.runtime.zero.config import ZeroStageEnum
    from deepspeed.utils.tensor_fragment import fragment_address

    with (
        environment({"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1"}),
        torch.serialization.safe_globals([LossScaler, ZeroStageEnum, fragment_address]),
    ):
        yield


class Unaveraged(TrainerCallback):
    """For a lone worker, whose gradients DeepSpeed would flatten, average and copy back."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.trainer.model_wrapped.enable_backward_allreduce = False


@contextmanager
def states_without_frozen_weights() -> Iterator[None]:
    """A stage loads those from its start. transformers leaves them out only for a model that PEFT wraps."""
    from deepspeed import DeepSpeedEngine as Engine

    stock = Engine.load_checkpoint

    def load(*args: Any, **options: Any) -> Any:
        return stock(*args, **options | {"load_module_strict": False})

    save = partialmethod(Engine.save_checkpoint, exclude_frozen_parameters=True)
    with replaced(Engine, "save_checkpoint", save), replaced(Engine, "load_checkpoint", load):
        yield


def gathered(engine: Any, frozen: bool) -> dict[str, torch.Tensor]:
    """Whole weights, on the first worker. DeepSpeed's public way to gather them also pickles them."""
    if engine.zero_optimization_partition_weights():
        return engine._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters=not frozen)
    return engine.module.state_dict()


def named_for_saving(model: PreTrainedModel, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """As `save_pretrained` would write them. It offers no choice of which go in which shard."""
    untied = {name: weights[name] for name in weights.keys() - model.all_tied_weights_keys.keys()}
    return {name: one.contiguous() for name, one in revert_weight_conversion(model, untied).items()}


class Tokenized:
    """Goes before a TRL trainer that would tokenize our rows again, among a class's bases."""

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset


def unpad(model: PreTrainedModel) -> None:
    """TRL pays for padding and for shared prompts, and a prefix tree does not. Call it once TRL adds its head."""
    stock = model.forward

    def forward(*args: Any, **inputs: Any) -> Any:
        if args or not NEEDED <= inputs.keys() <= ALLOWED:
            return stock(*args, **inputs)
        scored = inputs["labels"][:, 1:] != IGNORED
        long = scored.shape[1] >= rope_limit(model.config)  # Padding would then change a short row's angles.
        if not (scored.any() and (long or can_branch(model.config, scored.shape[1]))):
            return stock(**inputs)
        batch, places = _laid_out(model, inputs["input_ids"], inputs["attention_mask"].bool(), scored)

        def keep_scored(_trunk: Any, _args: Any, output: Any) -> None:
            output.last_hidden_state = output.last_hidden_state.flatten(0, 1)[None, places]

        with model.base_model.register_forward_hook(keep_scored):
            output = stock(
                **batch.inputs(model.device, model.dtype),
                shift_labels=inputs["labels"][:, 1:][None, scored],
                fused_lm_head=True,
            )
        for name, values in list(output.items()):
            if values.ndim:
                output[name] = values.new_zeros(scored.shape).masked_scatter(scored, values)
        return output

    model.forward = forward


def _laid_out(
    model: PreTrainedModel, ids: torch.Tensor, real: torch.Tensor, scored: torch.Tensor
) -> tuple[Batch, np.ndarray]:
    """The tree, and the place of each token that comes before a scored one."""
    sequences, before = [], []
    for row, kept, wanted in zip(*(part.cpu().numpy() for part in (ids, real, scored)), strict=True):
        if wanted.any():
            before.append(kept.cumsum()[:-1][wanted] - 1)
            sequences.append(tuple(row[kept][: before[-1][-1] + 1].tolist()))
    batch = Batch(grow(sequences, model.config))
    return batch, np.concatenate([batch.paths[index][at] for index, at in enumerate(before)])
