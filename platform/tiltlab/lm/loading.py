"""Loads models whole or not at all: safetensors only, and never code from the model's repository."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedModel,
)
from transformers.integrations import is_deepspeed_zero3_enabled

from tiltlab.errors import InputError
from tiltlab.links import links
from tiltlab.lm.compat import rope_by_row, unsharded
from tiltlab.lm.identity import (
    ADAPTED,
    MODEL_FILES,
    adapter_base,
    check_files,
    folder_of,
    weight_files,
    weight_shapes,
)
from tiltlab.lm.renderer import Renderer, Template

OTHER_SENSES = re.compile(r"vision|visual|audio|multi_modal")
"""The weights that a class for text alone leaves out of a model that also sees or hears."""


def pretrained(kind: Any, name: str | Path, **options: Any) -> Any:
    """`kind.from_pretrained` for a folder or a Hub `id[@revision]`."""
    repository, _, revision = (str(name), "", "") if Path(name).is_dir() else str(name).partition("@")
    return kind.from_pretrained(repository, revision=revision or None, trust_remote_code=False, **options)


def load_config(name: str | Path, **changes: Any) -> Any:
    """Another trainer's adapter has that of its base."""
    if ((folder := folder_of(str(name))) / ADAPTED).is_file():
        return AutoConfig.from_pretrained(folder / ADAPTED, trust_remote_code=False, **changes)
    base = adapter_base(folder)
    return load_config(base, **changes) if base else pretrained(AutoConfig, name, **changes)


def load_renderer(name: str | Path, template: Template = "auto") -> Renderer:
    folder = folder_of(str(name))
    if (base := adapter_base(folder)) and not (folder / "tokenizer_config.json").exists():
        return load_renderer(base, template)
    return Renderer(pretrained(AutoTokenizer, name), template)


def load_model(
    name: str | Path,
    kind: Any = AutoModelForCausalLM,
    *,
    new_head: bool = False,
    **options: Any,
) -> PreTrainedModel:
    """In fp32 unless told otherwise: bf16 moves log-probabilities by as much as the drift we look for.

    Any missing or unexpected weight is refused. `new_head` excepts those outside the trunk.
    An adapter is added into its base's weights, on the CPU. Given a `device_map`, even None, it stays apart.
    """
    check_files(folder := folder_of(str(name)), str(name))
    options = {"dtype": torch.float32, "config": load_config(name), **options}
    if adapter_base(folder):
        ours = (folder / ADAPTED).is_file()
        new_head |= ours and any(".lora_" not in key for key in weight_shapes(folder))
        with unsharded():
            adapted = _with_adapter(folder, str(name), kind, new_head, options)
            model = adapted.get_base_model() if "device_map" in options else _merged(adapted)
        if ours and (folder / "generation_config.json").is_file() and model.can_generate():
            model.generation_config = GenerationConfig.from_pretrained(folder)
        return model
    family = type(options["config"])
    wraps_text = family in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and family not in MODEL_FOR_CAUSAL_LM_MAPPING
    if kind is AutoModelForCausalLM and wraps_text:
        kind = AutoModelForImageTextToText
    if is_deepspeed_zero3_enabled():
        with unsharded():
            _whole(kind, name, new_head, options | {"device_map": "meta", "use_kernels": False})
        model = pretrained(kind, name, use_safetensors=True, **options)
    else:
        model = _whole(kind, name, new_head, options)
    rope_by_row(model)
    return model


def _whole(kind: Any, name: str | Path, new_head: bool, options: dict[str, Any]) -> PreTrainedModel:
    # With this, a weight of the wrong shape is reported with the others, and not raised.
    reporting = {"output_loading_info": True, "ignore_mismatched_sizes": True}
    model, report = pretrained(kind, name, use_safetensors=True, **reporting, **options)
    text_only = model.config.model_type != options["config"].model_type
    faults = {
        "missing": report["missing_keys"],
        "unexpected": [
            key for key in report["unexpected_keys"] if not (text_only and OTHER_SENSES.search(key))
        ],
    }
    if new_head:
        trunk = f"{model.base_model_prefix}."
        faults = {fault: [key for key in keys if key.startswith(trunk)] for fault, keys in faults.items()}
    faults["of the wrong shape"] = [key for key, *_ in report["mismatched_keys"]]
    found = [f"{len(keys)} {fault}, such as {min(keys)}" for fault, keys in faults.items() if keys]
    if found:
        raise InputError(
            f"The weights of {name} do not fit {type(model).__name__}: {'; '.join(found)}. "
            "Save the model from that class, with its own config."
        )
    return model


def _with_adapter(folder: Path, name: str, kind: Any, new_head: bool, options: dict[str, Any]) -> Any:
    """A base that is an adapter too is merged, as PEFT holds only one."""
    base = str(adapter_base(folder))
    if adapter_base(under := folder_of(base)):
        return _adapted(_merged(_with_adapter(under, base, kind, new_head, options)), folder, name)
    return _adapted(load_model(base, kind, new_head=new_head, **options), folder, name)


def _adapted(base: PreTrainedModel, folder: Path, name: str) -> Any:
    from peft import PeftConfig, PeftModel

    config = PeftConfig.from_pretrained(str(folder))
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise InputError(
            f"The adapter {name} acts through its prompt. Only one that changes weights can be used."
        )
    if not base.can_generate() and config.task_type == "CAUSAL_LM":  # A reward model starts from its trunk.
        config.task_type = None
    if (folder / "tokenizer_config.json").exists():
        tokens = len(pretrained(AutoTokenizer, folder))
        if tokens > base.get_input_embeddings().num_embeddings:
            saved = (shape for key, shape in weight_shapes(folder).items() if "lora_" not in key)
            if not (
                getattr(config, "trainable_token_indices", None)
                or any(shape[:1] == [tokens] for shape in saved)
            ):
                raise InputError(
                    f"The adapter {name} adds tokens, and their embeddings would be random. "
                    "Save it with `save_embedding_layers=True`."
                )
            base.resize_token_embeddings(tokens)
    try:
        adapted = PeftModel.from_pretrained(base, str(folder), config=config, strict_adapter_check="ignore")
        # PEFT's own check would refuse the second copy that PEFT saves of a whole module.
        report = adapted.load_adapter(str(folder), "default", strict_adapter_check="ignore")
        if odd := report.missing_keys + [
            key for key in report.unexpected_keys if ".modules_to_save." not in key
        ]:
            raise ValueError(f"{odd[0]} is missing or unexpected.")
    except (RuntimeError, KeyError, ValueError) as error:
        raise InputError(
            f"The adapter {name} does not fit its base. Save it again, with its tokenizer: "
            f"{' '.join(str(error).split())[:200]}"
        ) from error
    return adapted


def _merged(adapted: Any) -> PreTrainedModel:
    """An adapter on one of two tied layers must not be merged into both, so they are tied again only if equal."""
    seen, tied = set(), getattr(adapted.config, "tie_word_embeddings", False)
    for module in adapted.modules():
        for key, weight in list(module.named_parameters(recurse=False)):
            if weight in seen:
                setattr(module, key, torch.nn.Parameter(weight.detach().clone()))
            seen.add(weight)
    model = adapted.merge_and_unload().requires_grad_(True)
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if head is not None and tied:
        model.config.tie_word_embeddings = torch.equal(head.weight, embeddings.weight)
        if model.config.tie_word_embeddings:
            head.weight = embeddings.weight
    return model


def _shared_files(folder: Path) -> list[Path]:
    """A copy that followed the links has its own."""
    return [folder / name for name in links(folder) if (folder / name).is_symlink()]


def series_of(name: str | Path) -> Any:
    """Equal for checkpoints that differ only in the values of a few tensors. None for whole weights."""
    folder = folder_of(str(name))
    if not (_shared_files(folder) or adapter_base(folder)):
        return None
    texts = {
        file.name: _unordered(json.loads(file.read_bytes()))
        if file.name == "adapter_config.json"
        else file.read_bytes()
        for pattern in MODEL_FILES
        for file in folder.glob(pattern)
        if file.suffix != ".safetensors" and file.name != "trainer_state.json"
    }
    under, base = [file.resolve() for file in _shared_files(folder)], adapter_base(folder)
    while base:
        under += weight_files(folder_of(base))
        base = adapter_base(folder_of(base))
    return texts, weight_shapes(folder), [(file, file.stat().st_mtime_ns) for file in under]


def _unordered(config: dict[str, Any]) -> dict[str, Any]:
    """PEFT writes a set as a list."""
    return config | {"target_modules": sorted(config.get("target_modules") or ())}


@torch.no_grad()
def overwrite(model: PreTrainedModel, name: str | Path) -> bool:
    """Makes a model into another of its series. False, with no change, if a tensor has no place of that name."""
    folder = folder_of(str(name))
    places = {
        re.sub(r"(\.lora_\w+)\.default", r"\1", key): tensor for key, tensor in model.state_dict().items()
    }
    tensors = {
        key.removeprefix("base_model.model."): tensor
        for file in {*weight_files(folder)}.difference(_shared_files(folder))
        for key, tensor in load_file(file).items()
    }
    if not all(key in places and not places[key].is_meta for key in tensors):
        return False
    for key, tensor in tensors.items():
        places[key].copy_(tensor)
    return True


def stop_tokens(model: PreTrainedModel, renderer: Renderer) -> frozenset[int]:
    """Every token that ends an answer."""
    declared = model.generation_config.eos_token_id
    ids = declared if isinstance(declared, list) else [declared]
    return frozenset(
        {renderer.end_of_turn, renderer.end_of_call, renderer.tokenizer.eos_token_id, *ids} - {None}
    )


def decoder_blocks(model: PreTrainedModel) -> torch.nn.ModuleList:
    depth = model.config.get_text_config().num_hidden_layers
    lists = (module for module in model.get_decoder().modules() if isinstance(module, torch.nn.ModuleList))
    return next(blocks for blocks in lists if len(blocks) == depth)


def context_length(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 2**31
