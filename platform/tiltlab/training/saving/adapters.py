"""Saves LoRA's adapters in PEFT's format."""

import copy
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedModel

from tiltlab.links import link, links
from tiltlab.lm.identity import ADAPTED, ADAPTER, INDEX, adapter_base, folder_of, weight_files
from tiltlab.lm.loading import load_config, load_model
from tiltlab.training.saving.shards import METADATA, Tensors, stored_once


def save_adapter(model: PreTrainedModel, trained: Tensors, start: str, folder: Path, shared: Path) -> None:
    """PEFT cannot load one adapter on top of another, so the adapter that training started from is folded in."""
    config = copy.deepcopy(model.peft_config["default"])
    config.inference_mode = True
    config.task_type, config.modules_to_save = (
        ("CAUSAL_LM", None) if model.can_generate() else ("SEQ_CLS", ["score"])
    )
    tensors = {
        f"base_model.model.{name.replace('.default.', '.')}": one.cpu() for name, one in trained.items()
    }
    origin = folder_of(start)
    if (origin / ADAPTED).is_file():
        tensors = _stacked(config, tensors, LoraConfig.from_pretrained(origin), load_file(origin / ADAPTER))
        _write_adapter(model, config, tensors, str(adapter_base(origin)), folder, shared)
    elif adapter_base(
        origin
    ):  # Another trainer's may be of any kind, which only whole weights can stand for.
        with TemporaryDirectory(dir=folder.parent) as scratch:
            _write_adapter(model, config, tensors, start, Path(scratch), None)
            kind = AutoModelForCausalLM if model.can_generate() else AutoModelForSequenceClassification
            load_model(scratch, kind).save_pretrained(folder)
    else:
        _write_adapter(model, config, tensors, start, folder, shared)


def _write_adapter(
    model: PreTrainedModel, config: LoraConfig, tensors: Tensors, base: str, folder: Path, shared: Path | None
) -> None:
    name, _, revision = (base, "", "") if Path(base).is_dir() else base.partition("@")
    config.base_model_name_or_path, config.revision = name, revision or None
    config.target_modules, config.target_parameters = (
        sorted(names) if names else None for names in (config.target_modules, config.target_parameters)
    )
    config.save_pretrained(folder)
    save_file(tensors, folder / ADAPTER, METADATA)
    adapted = copy.deepcopy(model.config)
    adapted.architectures = [type(model).__name__]
    adapted.tie_word_embeddings = getattr(
        load_config(base), "tie_word_embeddings", False
    )  # A merge may untie.
    adapted.to_json_file(folder / ADAPTED)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    if not shared:
        return
    targets = {}
    # A base in the study moves with it. transformers takes the one that it finds beside an adapter.
    if (home := Path(base)).is_relative_to(shared.parent):
        files = filter(Path.exists, (home / "config.json", home / INDEX, *weight_files(home)))
        theirs = links(home)
        targets = {file.name: theirs.get(file.name, file) for file in files}
    vocabulary = folder / "tokenizer.json"
    if vocabulary.exists() and vocabulary.stat().st_size > (folder / ADAPTER).stat().st_size / 2:
        targets[vocabulary.name] = stored_once(vocabulary.read_bytes(), vocabulary.suffix, shared)
        vocabulary.unlink()
    link(folder, targets)


def _stacked(config: LoraConfig, ours: Tensors, earlier: LoraConfig, theirs: Tensors) -> Tensors:
    """One adapter that adds what both do, with the sum of their ranks. `config` becomes its config."""
    scale, ranks = config.lora_alpha / config.r, (config.r, earlier.r)
    ratio = earlier.lora_alpha / earlier.r / scale
    both = {name: tensor for name, tensor in ours.items() if ".lora_" not in name}
    for name in {name for name in (*ours, *theirs) if ".lora_" in name}:
        # A mixture's experts lie along the same axis as the rank: outside it in A, and inside it in B.
        down = ".lora_A." in name
        one, other = (
            side[name].unflatten(*((0, (-1, rank)) if down else (1, (rank, -1)))) if name in side else None
            for side, rank in zip((ours, theirs), ranks, strict=True)
        )
        if other is not None and not down and ratio != 1:
            other = ratio * other.float()
        like = next(part for part in (one, other) if part is not None)
        parts = [
            like.new_zeros(like.shape[0], rank, like.shape[2]) if part is None else part
            for part, rank in zip((one, other), ranks, strict=True)
        ]
        both[name] = torch.cat(parts, 1).flatten(*((0, 1) if down else (1, 2)))
    config.r, config.lora_alpha = sum(ranks), scale * sum(ranks)
    config.target_modules = {*config.target_modules, *earlier.target_modules}
    config.target_parameters = {*(config.target_parameters or ()), *(earlier.target_parameters or ())}
    return both
