"""Saves frozen tensors once in a study, as shards that its models link to."""

import hashlib
import json
import re
from collections import defaultdict
from pathlib import Path
from uuid import uuid4

import torch
from safetensors.torch import save, save_file
from transformers import PreTrainedModel

from tiltlab.links import link
from tiltlab.lm.identity import INDEX
from tiltlab.seals import DRAFT
from tiltlab.training.compat import named_for_saving

type Tensors = dict[str, torch.Tensor]
METADATA = {"format": "pt"}
TRAINED = "trained.safetensors"


def save_in_shards(
    model: PreTrainedModel, trained: Tensors, frozen: Tensors, folder: Path, shared: Path
) -> None:
    """A shard for each frozen block, so that stages with other `top_layers` or another head still share theirs."""
    blocks = defaultdict[str, Tensors](dict)
    for name, tensor in named_for_saving(model, frozen).items():
        blocks[re.sub(r"(\.\d+)\..*", r"\1", name)][name] = tensor
    targets, places = {}, dict[str, str]()
    for tensors in blocks.values():
        target = stored_once(save(tensors, METADATA), ".safetensors", shared)
        targets[target.name] = target
        places |= dict.fromkeys(tensors, target.name)
    model.save_pretrained(folder, state_dict={})  # for its configs
    (folder / "model.safetensors").unlink(missing_ok=True)
    save_file(trained := named_for_saving(model, trained), folder / TRAINED, METADATA)
    index = {"metadata": {}, "weight_map": places | dict.fromkeys(trained, TRAINED)}
    (folder / INDEX).write_text(json.dumps(index, indent=1, sort_keys=True))
    link(folder, targets)


def stored_once(content: bytes, suffix: str, shared: Path) -> Path:
    """Under its digest. Trials may write the same file at once."""
    file = shared / f"{hashlib.sha256(content).hexdigest()[:32]}{suffix}"
    if not file.exists() or file.stat().st_size != len(content):
        shared.mkdir(parents=True, exist_ok=True)
        (draft := shared / f"{uuid4().hex}{DRAFT}").write_bytes(content)
        draft.replace(file)
    return file
