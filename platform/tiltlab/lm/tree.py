"""Lays token sequences out as prefix trees, so that a stock model computes each shared prefix once.

A tree is one row of a batch. Each token sees its ancestors alone, and its position is its depth. A plain batch
is the same layout with a single branch in each row.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from tiltlab.lm.compat import BlockMask, attention_of, rope_limit
from tiltlab.lm.renderer import Tokens

# Attention in these reads the mask and the positions and nothing else. Others get plain batches.
TREE_ARCHITECTURES = frozenset(
    {"gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "llama", "mistral", "olmo2", "qwen2", "qwen3"}
)
ROOT = -1


@dataclass
class Memory:
    """The tokens that a model has read, with their keys and values, for later trees to grow from."""

    children: dict[tuple[int, int], int] = field(default_factory=dict)
    """(a parent's place, a token) → its place."""
    size: int = 0
    cache: DynamicCache = field(default_factory=DynamicCache)

    def clear(self) -> None:
        self.children, self.size, self.cache = {}, 0, DynamicCache()


class Tree:
    """Tokens in depth-first order. Their places follow those in `memory`."""

    def __init__(self, in_blocks: bool, memory: Memory | None, past_rope_limit: bool) -> None:
        self.in_blocks = in_blocks
        self.past_rope_limit = past_rope_limit
        self.memory = memory
        self.start = memory.size if memory else 0
        self.tokens: list[int] = []
        self.depths: list[int] = []
        self.paths: dict[int, np.ndarray] = {}
        """For the index of each sequence in this tree, the places of its tokens."""
        self._children = memory.children if memory else {}
        self._owners: list[int] = []  # for each token, the sequence that added it

    def known(self, sequence: Tokens, unused: int) -> list[int]:
        """The places of the tokens that need no adding. Only the first `unused` may come from memory."""
        path: list[int] = []
        for token in sequence:
            place = self._children.get((path[-1] if path else ROOT, token))
            if place is None or (place < self.start and len(path) >= unused):
                break
            path.append(place)
        return path

    def add(self, index: int, sequence: Tokens, path: list[int]) -> None:
        """`path` is what `known` gave."""
        for token in sequence[len(path) :]:
            place = self._children[path[-1] if path else ROOT, token] = self.start + len(self.tokens)
            self.tokens.append(token)
            self.depths.append(len(path))
            self._owners.append(index)
            path.append(place)
        self.paths[index] = np.array(path)
        if self.memory:
            self.memory.size = self.start + len(self.tokens)

    def sight(self, first: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """For `count` tokens from the `first`: the places that any sees, and (tokens, places) which sees which."""
        owners, rows = np.unique(self._owners[first : first + count], return_inverse=True)
        places = self.start + first + np.arange(len(rows))
        paths = [path[path <= places[-1]] for path in map(self.paths.__getitem__, owners)]
        keys = np.unique(np.concatenate(paths))
        on_path = np.zeros((len(paths), len(keys)), dtype=bool)
        for row, path in zip(on_path, paths, strict=True):
            row[np.searchsorted(keys, path)] = True
        return keys, on_path[rows] & (keys <= places[:, None])


def can_branch(config: Any, longest: int) -> bool:
    """Whether a tree gives this model's own attention on sequences up to `longest` tokens."""
    window = getattr(config, "sliding_window", None)
    return (
        config.model_type in TREE_ARCHITECTURES
        and attention_of(config) in ("sdpa", "eager")
        and (not window or longest <= window)
        and longest <= rope_limit(config)
    )


def grow(
    sequences: Sequence[Tokens],
    config: Any,
    room: float = math.inf,
    memory: Memory | None = None,
    unused: Sequence[int] = (),
) -> list[Tree]:
    """Trees of about `room` tokens at most, that together hold every sequence.

    With `memory`, `unused` counts the leading tokens of each sequence whose outputs nobody reads.
    """
    branches = can_branch(config, max(map(len, sequences), default=0))
    in_blocks = branches and attention_of(config) == "sdpa"
    if not in_blocks:
        # Attention within a row is then dense. At half the hidden size it is under a tenth of a token's cost.
        room, memory = min(room, max(config.get_text_config().hidden_size // 2, 128)), None
    trees: list[Tree] = []
    limit = rope_limit(config)  # A text within it shares nothing with one beyond it.
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence, skippable = sequences[index], unused[index] if memory else 0
        path = trees[-1].known(sequence, skippable) if trees else []
        # A new tree must compute the shared prefix again, so a long one earns more room.
        most = room + 3 * len(path) if branches else len(sequence)
        fits = trees and len(trees[-1].tokens) + len(sequence) - len(path) <= most
        if not fits or trees[-1].past_rope_limit != (len(sequence) > limit):
            trees.append(Tree(in_blocks, memory, past_rope_limit=len(sequence) > limit))
            path = trees[-1].known(sequence, skippable)
        trees[-1].add(index, sequence, path)
    return trees


class Batch:
    """Trees padded on the right into one forward call. A *place* counts tokens row after row."""

    def __init__(self, trees: Sequence[Tree]) -> None:
        self.trees = trees
        self.width = max(len(tree.tokens) for tree in trees)
        self.paths = {
            index: row * self.width + path - tree.start
            for row, tree in enumerate(trees)
            for index, path in tree.paths.items()
        }

    def inputs(self, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
        """The model's keyword arguments."""

        def padded(rows: list[list[int]]) -> torch.Tensor:
            return torch.tensor([row + [0] * (self.width - len(row)) for row in rows], device=device)

        def additive(visible: np.ndarray) -> torch.Tensor:
            mask = torch.zeros(visible.shape, dtype=dtype, device=device)
            return mask.masked_fill_(torch.from_numpy(~visible).to(device), torch.finfo(dtype).min)[:, None]

        first = self.trees[0]
        inputs = {"input_ids": padded([tree.tokens for tree in self.trees]), "use_cache": bool(first.memory)}
        if first.memory:
            inputs["cache"] = first.memory.cache
        elif all(tree.depths[-1] == len(tree.depths) - 1 for tree in self.trees):
            if any(tree.past_rope_limit for tree in self.trees):  # Positions then tell each row's own length.
                inputs["position_ids"] = padded([tree.depths for tree in self.trees])
            return inputs  # No branches: causal attention already hides the padding.
        inputs["position_ids"] = padded([tree.depths for tree in self.trees])
        if not first.in_blocks:
            visible = np.tile(np.eye(self.width, dtype=bool), (len(self.trees), 1, 1))
            for row, tree in zip(visible, self.trees, strict=True):
                row[: len(tree.tokens), : len(tree.tokens)] = tree.sight(0, self.width)[1]
            return inputs | {"attention_mask": additive(visible)}
        # Small blocks waste the least arithmetic, but each is a call, and copies the keys of its ancestors.
        size = max(64, self.width // 32, max(first.depths) // 4)
        keys, sights = zip(*(first.sight(at, size) for at in range(0, self.width, size)), strict=True)
        masks = [additive(sight[None]) for sight in sights]
        mask = masks[0].as_subclass(BlockMask)
        mask.blocks = torch.from_numpy(np.concatenate(keys)).to(device), masks
        return inputs | {"attention_mask": mask}


def batches(trees: Sequence[Tree], room: int) -> Iterator[Batch]:
    """Forward calls of about `room` tokens. Rows of like width go together, widest first."""
    if any(tree.in_blocks for tree in trees):
        yield from (Batch([tree]) for tree in trees)
        return
    widest = sorted(trees, key=lambda tree: -len(tree.tokens))
    done = 0
    while done < len(widest):
        rows = max(1, room // len(widest[done].tokens))
        yield Batch(widest[done : done + rows])
        done += rows


@contextmanager
def head_only_at(head: torch.nn.Module, places: torch.Tensor) -> Iterator[None]:
    """Feeds `head` only the hidden states at `places`, so that its output is (1, places, ...)."""
    with head.register_forward_pre_hook(
        lambda _, args: (args[0].flatten(0, 1)[places.to(args[0].device)][None],)
    ):
        yield


@contextmanager
def fed_to(head: torch.nn.Module) -> Iterator[list[torch.Tensor]]:
    """Collects the hidden states that `head` is called on."""
    fed: list[torch.Tensor] = []
    with head.register_forward_hook(lambda _, args, __: fed.append(args[0])):
        yield fed
