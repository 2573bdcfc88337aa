"""LoRA inside a stock model. Adapters are merged on export, so every later stage starts from whole weights."""

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tiltlab.config.stages import Lora


def add_adapters(model: PreTrainedModel, blocks: torch.nn.Module, lora: Lora) -> None:
    """On each linear layer of `blocks`. All else is frozen."""
    linear = {module for module in blocks.modules() if isinstance(module, torch.nn.Linear | Conv1D)}
    config = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=[name for name, module in model.named_modules() if module in linear],
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in linear),
    )
    inject_adapter_in_model(config, model)


def merged(model: PreTrainedModel, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """`weights` with each adapter added to its layer, in fp32: bf16 would round much of a small update away."""
    weights = dict(weights)
    for name, layer in model.named_modules():
        if isinstance(layer, LoraLayer) and f"{name}.base_layer.weight" in weights:
            down, up = (weights.pop(f"{name}.lora_{half}.default.weight").float() for half in "AB")
            update = layer.scaling["default"] * up @ down
            base = weights[f"{name}.base_layer.weight"]
            weights[f"{name}.base_layer.weight"] = base.float() + (
                update.T if layer.fan_in_fan_out else update
            )
    return {name.replace(".base_layer.", "."): tensor for name, tensor in weights.items()}
