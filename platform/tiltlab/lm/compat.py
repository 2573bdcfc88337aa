"""What this layer needs of transformers and DeepSpeed beyond their public interfaces."""

import inspect
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from transformers import PreTrainedModel
from transformers.integrations import deepspeed

from tiltlab.patches import replaced


class BlockMask(torch.Tensor):
    """A mask that makes torch attend a block of tokens at a time, so that the cost follows the depth of a tree.

    transformers hands a 4-D mask to torch unread, under activation checkpointing too. Its own way to change
    attention is a registry for the whole process, and a setting on the user's model.
    """

    blocks: tuple[torch.Tensor, list[torch.Tensor]]
    """The places of each block's keys, block after block; and each block's (1, 1, its tokens, its keys) to add."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not sdpa:
            result = super().__torch_function__(func, types, args, kwargs)
            if isinstance(result, cls):  # accelerate moves a layer's inputs, and DeepSpeed detaches them.
                result.blocks = args[0].blocks
            return result
        (query, *pair), (places, masks) = args, kwargs["attn_mask"].blocks  # (rows, heads, tokens, head size)
        heights, widths = ([mask.shape[axis] for mask in masks] for axis in (2, 3))
        keys, values = (part.index_select(2, places.to(part.device)).split(widths, 2) for part in pair)
        parts = zip(query.tensor_split(np.cumsum(heights)[:-1].tolist(), 2), keys, values, masks, strict=True)
        return torch.cat([sdpa(*part, **kwargs | {"attn_mask": mask.to(query)}) for *part, mask in parts], 2)


def attention_of(config: Any) -> str:
    """transformers has a public way to set it, and none to read it."""
    return config._attn_implementation


def allow_through(model: PreTrainedModel) -> PreTrainedModel:
    """Makes `model(through=f)` return `f(model)`, so that DeepSpeed's hooks wrap `f` as a forward pass."""
    stock = model.forward

    def forward(*args: Any, through: Callable[[PreTrainedModel], Any] | None = None, **kwargs: Any) -> Any:
        return through(model) if through else stock(*args, **kwargs)

    model.forward = forward
    return model


def rope_limit(config: Any) -> float:
    """The length past which LongRoPE turns every position of a text by other angles."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    kinds = [kind for kind in (rope, *rope.values()) if isinstance(kind, dict)]  # It can differ by layer.
    limits = (
        kind["original_max_position_embeddings"] for kind in kinds if kind.get("rope_type") == "longrope"
    )
    return min(limits, default=math.inf)


def rope_by_row(model: PreTrainedModel) -> ExitStack:
    """transformers picks LongRoPE's angles by a batch's longest row. Until this is closed, each row picks its own."""
    hooks, limit = ExitStack(), rope_limit(model.config)

    def redo_short_rows(rotary: Any, args: Any, kwargs: Any, output: Any) -> Any:
        call = inspect.signature(rotary.forward).bind(*args, **kwargs)
        long = call.arguments["position_ids"].amax(-1, keepdim=True) >= limit
        call.arguments["position_ids"] = call.arguments["position_ids"] * ~long
        short = rotary.forward(*call.args, **call.kwargs)
        return tuple(torch.where(long[..., None], *pair) for pair in zip(output, short, strict=True))

    for module in model.modules() if limit < math.inf else ():
        if hasattr(module, "rope_type"):
            hooks.enter_context(module.register_forward_hook(redo_short_rows, with_kwargs=True))
    return hooks


@contextmanager
def unsharded() -> Iterator[None]:
    """Loads as if ZeRO 3 were off. Under it, transformers reports no unexpected weight, and PEFT cannot merge."""
    config, deepspeed._hf_deepspeed_config_weak_ref = deepspeed._hf_deepspeed_config_weak_ref, None
    try:
        yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = config


def _import_bitsandbytes_alone() -> None:
    """On some CPUs it fetches a kernel from the Hub as it is imported, which TRL and PEFT do if it is installed."""
    if find_spec("bitsandbytes"):
        import kernels

        def refuse(*_: Any, **__: Any) -> None:
            raise ImportError("tiltlab runs no code from the Hub.")

        logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
        with replaced(kernels, "get_kernel", refuse):
            import_module("bitsandbytes")


_import_bitsandbytes_alone()
