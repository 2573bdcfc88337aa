"""Loads models whole or not at all: safetensors only, and never code from the model's repository."""

import re
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedModel,
)
from transformers.integrations import is_deepspeed_zero3_enabled

from tiltlab.errors import InputError
from tiltlab.lm.compat import rope_by_row, unsharded
from tiltlab.lm.identity import adapter_base, check_files, folder_of, weight_shapes
from tiltlab.lm.renderer import Renderer, Template

OTHER_SENSES = re.compile(r"vision|visual|audio|multi_modal")
"""The weights that a class for text alone leaves out of a model that also sees or hears."""


def pretrained(kind: Any, name: str | Path, **options: Any) -> Any:
    """`kind.from_pretrained` for a folder or a Hub `id[@revision]`."""
    repository, _, revision = (str(name), "", "") if Path(name).is_dir() else str(name).partition("@")
    return kind.from_pretrained(repository, revision=revision or None, trust_remote_code=False, **options)


def load_config(name: str | Path, **changes: Any) -> Any:
    """An adapter's is that of its base."""
    base = adapter_base(folder_of(str(name)))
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
    merge: bool = False,
    **options: Any,
) -> PreTrainedModel:
    """In fp32 unless told otherwise: bf16 moves log-probabilities by as much as the drift we look for.

    Any missing or unexpected weight is refused. `new_head` excepts those outside the trunk.
    `merge` adds an adapter into its base's weights.
    """
    check_files(folder := folder_of(str(name)), str(name))
    options = {"dtype": torch.float32, "config": load_config(name), **options}
    if base := adapter_base(folder):
        with unsharded():
            model = load_model(base, kind, new_head=new_head, merge=True, **options)
            return _adapted(model, folder, str(name), merge)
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


def _adapted(base: PreTrainedModel, folder: Path, name: str, merge: bool) -> PreTrainedModel:
    from peft import PeftConfig, PeftModel

    config = PeftConfig.from_pretrained(str(folder))
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise InputError(
            f"The adapter {name} acts through its prompt. Only one that changes weights can be used."
        )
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
        adapted = PeftModel.from_pretrained(base, str(folder), strict_adapter_check="ignore")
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
    return _merged(adapted) if merge else adapted.get_base_model()


def _merged(adapted: Any) -> PreTrainedModel:
    """An adapter on one of two tied layers must not be merged into both, so they are tied again only if equal."""
    seen = set()
    for module in adapted.modules():
        for key, weight in list(module.named_parameters(recurse=False)):
            if weight in seen:
                setattr(module, key, torch.nn.Parameter(weight.detach().clone()))
            seen.add(weight)
    model = adapted.merge_and_unload().requires_grad_(True)
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if head is not None and getattr(model.config, "tie_word_embeddings", False):
        if torch.equal(head.weight, embeddings.weight):
            head.weight = embeddings.weight
        else:
            model.config.tie_word_embeddings = False
    return model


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
