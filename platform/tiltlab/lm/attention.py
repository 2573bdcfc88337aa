"""Attention over a prefix tree, a block of tokens at a time, so that its cost follows the depth of the tree.

It wraps transformers' `sdpa`, and acts only on a call that passes `blocks`. Any other call goes through as it is.
An implementation under a name of its own would have to be set on the user's model, and stay set for the
backward pass.
"""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface

_sdpa = AttentionInterface()["sdpa"]


@dataclass(frozen=True)
class Blocks:
    """Consecutive runs of a row's tokens, each with the keys that any of its tokens sees."""

    keys: torch.Tensor
    """The places of each block's keys, block after block."""
    masks: list[torch.Tensor]
    """For each block, (1, 1, its tokens, its keys), to add to the attention scores."""


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *args: Any,
    blocks: Blocks | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """`query`, `key` and `value` are (rows, heads, tokens, head size)."""
    if blocks is None:
        return _sdpa(module, query, key, value, *args, **options)
    heights, widths = ([mask.shape[axis] for mask in blocks.masks] for axis in (2, 3))
    keys, values = (
        part.index_select(2, blocks.keys.to(part.device)).split(widths, 2) for part in (key, value)
    )
    parts = zip(query.split(heights, 2), keys, values, blocks.masks, strict=True)
    return torch.cat([_sdpa(module, *part, mask.to(query), **options)[0] for *part, mask in parts], 1), None


AttentionInterface.register("sdpa", _attend)
