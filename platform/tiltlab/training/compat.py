"""What this layer patches in TRL, DeepSpeed, PEFT and accelerate, and the switches that it sets for a worker."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partialmethod
from typing import Any

import numpy as np
import torch
import trl.trainer.utils
from accelerate.state import AcceleratorState
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedModel, Trainer, TrainerCallback
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from trl.kernels import ChunkedLogProbFunction
from trl.models import unwrap_model_for_generation

from tiltlab.lm.compat import rope_limit
from tiltlab.lm.tree import Batch, can_branch, grow
from tiltlab.patches import environment, replaced
from tiltlab.training.encoding import IGNORED

# A call with any other argument, such as one for packed rows or router logits, goes to TRL as it is.
NEEDED = {"input_ids", "attention_mask", "labels", "fused_lm_head"}
ALLOWED = NEEDED | {"use_cache"}
MOST_LOGITS = 2**26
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


@contextmanager
def for_sampling(trainer: Any) -> Iterator[PreTrainedModel]:
    """The policy, whole. Under ZeRO 3, TRL would also gather a critic that is a model of its own."""
    engine, critic = trainer.model_wrapped, getattr(trainer.model, "critic", None)
    idle = set(critic.parameters()) if isinstance(critic, PreTrainedModel) else set()
    needed = [weight for weight in engine.parameters() if weight not in idle]
    options = {"gradient_checkpointing_kwargs": trainer.args.activation_checkpointing_kwargs}
    with (
        replaced(engine, "parameters", needed.__iter__),
        unwrap_model_for_generation(engine, trainer.accelerator, **options) as policy,
    ):
        yield policy


def destroy_engines(trainer: Trainer) -> None:
    """The frozen models' too. ZeRO 3 has a global stack of modules, whose leftovers keep whole models in memory."""
    from deepspeed import DeepSpeedEngine
    from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK

    for engine in {one for one in vars(trainer).values() if isinstance(one, DeepSpeedEngine)}:
        engine.destroy()
    FWD_MODULE_STACK.clear()


@contextmanager
def attention_for_any_shape() -> Iterator[None]:
    """torch prefers cuDNN's on recent GPUs, which compiles a kernel for each new shape. Trees seldom repeat one."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield


def quantize(blocks: torch.nn.Module, device: str) -> None:
    """To NF4, in place. transformers quantizes only as it loads, which is before an adapter can be merged."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    for name, layer in list(blocks.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            small = Linear4bit(
                layer.in_features,
                layer.out_features,
                False,
                layer.weight.dtype,
                quant_type="nf4",
                device="meta",
            )
            small.weight = Params4bit(layer.weight.data, False, quant_type="nf4", module=small).to(device)  # type: ignore[misc]
            small.bias = layer.bias
            small.support_avx512bf16_for_cpu = False  # It would repack the weights for inference alone.
            blocks.set_submodule(name, small)


class WholeLogits:
    """Stands in for TRL's tiled head, which on a CPU computes the logits twice and passes over them a dozen times."""

    def __init__(self, places: np.ndarray) -> None:
        """Of each token that it will be given. Those at one place in the tree share their logits."""
        _, firsts, back = np.unique(places, return_index=True, return_inverse=True)
        self.firsts, self.back = torch.from_numpy(firsts), torch.from_numpy(back)

    def apply(
        self, hidden: torch.Tensor, weight: torch.Tensor, bias: Any, targets: torch.Tensor, *rest: Any
    ) -> Any:
        temperature, _, softcap, scale, outputs, *unusual = rest
        fits = (
            hidden.is_cpu and len(self.firsts) * len(weight) <= MOST_LOGITS and not hasattr(weight, "ds_id")
        )
        if not fits or "log_sum_sq_probs" in outputs or any(one is not None for one in (softcap, *unusual)):
            return ChunkedLogProbFunction.apply(hidden, weight, bias, targets, *rest)
        logits = torch.nn.functional.linear(hidden[self.firsts], weight, bias).float()
        logits = logits if scale == temperature else logits * (scale / temperature)
        logprobs = logits.log_softmax(-1)
        return (
            logprobs[self.back, targets],
            -torch.linalg.vecdot(logprobs.exp(), logprobs)[self.back] if "entropy" in outputs else None,
            None,
            logits.detach().mean(-1)[self.back] if "mean_logits" in outputs else None,
            logits.argmax(-1)[self.back] == targets if "is_top1" in outputs else None,
            None,
        )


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

        with (
            model.base_model.register_forward_hook(keep_scored),
            replaced(trl.trainer.utils, "_ChunkedLogProbFunction", WholeLogits(places)),
        ):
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
