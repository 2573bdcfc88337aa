"""LoRA inside a stock model. Adapters are merged on export, so every later stage starts from whole weights."""

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer, ParamWrapper
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tiltlab.config.stages import Lora
from tiltlab.training.compat import expert_update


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


def merged(model: PreTrainedModel, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """`weights` with each adapter added to its layer, in fp32: bf16 would round much of a small update away."""
    whole = {_bare(name): tensor for name, tensor in weights.items() if ".lora_" not in name}
    for name, layer in model.named_modules():
        if isinstance(layer, LoraLayer) and f"{name}.lora_A.default.weight" in weights:
            down, up = (weights[f"{name}.lora_{half}.default.weight"].float() for half in "AB")
            if isinstance(layer, ParamWrapper):
                key, update = layer.parameter_name, expert_update(layer, down, up)
            else:
                key, update = "weight", layer.scaling["default"] * up @ down
            key = _bare(f"{name}.{key}")
            whole[key] = whole[key].float() + (update.T if layer.fan_in_fan_out else update)
    return whole


def _bare(name: str) -> str:
    return name.replace(".base_layer", "")
