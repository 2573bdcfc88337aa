"""Runs TRL's padded batches as prefix trees. Its losses, its metrics and its fused head stay its own."""

from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from tiltlab.lm.tree import Batch, can_branch, grow
from tiltlab.training.encoding import IGNORED

# A call with any other argument, such as one for packed rows or router logits, goes to TRL as it is.
NEEDED = {"input_ids", "attention_mask", "labels", "fused_lm_head"}
ALLOWED = NEEDED | {"use_cache"}


def unpad(model: PreTrainedModel) -> None:
    """Call it once TRL has added its head. Padding then costs nothing, and a shared prompt is read once."""
    stock = model.forward

    def forward(*args: Any, **inputs: Any) -> Any:
        if args or not NEEDED <= inputs.keys() <= ALLOWED:
            return stock(*args, **inputs)
        scored = inputs["labels"][:, 1:] != IGNORED
        if not (scored.any() and can_branch(model.config, scored.shape[1])):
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
