"""Statements as bags of token activations, each distinct token stored once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

DEFAULT_SPAN = 2
"""How many final tokens count as actualised where nothing says which do."""


@dataclass(frozen=True)
class Bags:
    """A *slot* is one place in one bag. Statements that open alike have the same first tokens."""

    tokens: np.ndarray
    """(distinct tokens, d)"""
    slots: np.ndarray
    """(slots,): rows of `tokens`, bag after bag."""
    sizes: np.ndarray
    """(bags,)"""
    actualised: np.ndarray
    """(slots,): whether the token is one of those that settle the claim."""
    negated: np.ndarray
    """(bags,)"""

    @classmethod
    def of(
        cls, bags: BagsLike, actualised: Sequence[ArrayLike] | None = None, negated: ArrayLike | None = None
    ) -> Bags:
        """From (tokens, d) arrays, each with a boolean mask of its actualised tokens."""
        if isinstance(bags, Bags):
            return bags
        arrays = [np.asarray(bag, dtype=np.float32) for bag in bags]
        if not arrays:
            raise ValueError("There are no bags.")
        for index, array in enumerate(arrays):
            if array.ndim != 2 or not array.size or array.shape[1] != arrays[0].shape[1]:
                raise ValueError(
                    f"Bag {index} has shape {array.shape}. Bags are (tokens, d), all with one d."
                )
            if not np.isfinite(array).all():
                raise ValueError(f"Bag {index} holds NaN or infinity.")
        sizes = np.array([len(array) for array in arrays])
        if actualised is None:
            actualised = [np.arange(size) >= size - DEFAULT_SPAN for size in sizes]
        masks = [np.asarray(mask, dtype=bool) for mask in actualised]
        if [mask.shape for mask in masks] != [(size,) for size in sizes]:
            raise ValueError("`actualised` needs a mask for each bag, with one entry for each token.")
        rows: dict[bytes, int] = {}
        slots = np.array([rows.setdefault(token.tobytes(), len(rows)) for array in arrays for token in array])
        tokens = np.frombuffer(b"".join(rows), dtype=np.float32).reshape(len(rows), -1)
        flags = np.broadcast_to(np.asarray(False if negated is None else negated, dtype=bool), sizes.shape)
        return cls(tokens, slots, sizes, np.concatenate(masks), flags)

    def __len__(self) -> int:
        return len(self.sizes)

    def where(self, chosen: np.ndarray) -> Bags:
        """The bags that a boolean mask picks, with only their own tokens."""
        kept = chosen[self.owners]
        used, slots = np.unique(self.slots[kept], return_inverse=True)
        return Bags(self.tokens[used], slots, self.sizes[chosen], self.actualised[kept], self.negated[chosen])

    @cached_property
    def owners(self) -> np.ndarray:
        """(slots,): the bag of each slot."""
        return np.repeat(np.arange(len(self)), self.sizes)

    @cached_property
    def starts(self) -> np.ndarray:
        """(bags,): the first slot of each bag."""
        return np.cumsum(self.sizes) - self.sizes

    def last(self) -> np.ndarray:
        """(bags, d)"""
        return self.tokens[self.slots[self.starts + self.sizes - 1]]

    def means(self) -> np.ndarray:
        """(bags, d)"""
        shares = (1 / self.sizes[self.owners]).astype(np.float32)
        return csr_array((shares, (self.owners, self.slots)), (len(self), len(self.tokens))) @ self.tokens

    def highest(self, scores: np.ndarray) -> np.ndarray:
        """Each bag's highest token score, (distinct tokens, ...) → (bags, ...)."""
        return np.maximum.reduceat(scores[self.slots], self.starts)

    def total(self, values: np.ndarray) -> np.ndarray:
        """Sums over the slots of each token, (problems, slots) → (problems, distinct tokens)."""
        return np.stack([np.bincount(self.slots, row, len(self.tokens)) for row in values])

    def standardised(self) -> tuple[Bags, np.ndarray, np.ndarray]:
        """These bags with mean 0 and variance 1 over their slots, then the mean and scale that it took."""
        shares = (np.bincount(self.slots) / len(self.slots)).astype(np.float32)
        mean = shares @ self.tokens
        tokens = self.tokens - mean
        spread = np.sqrt(np.einsum("t,td,td->d", shares, tokens, tokens))
        scale = np.where(spread > 1e-5 * np.abs(mean), spread, np.inf)  # a constant column is only rounding
        tokens /= scale
        return replace(self, tokens=tokens), mean, scale


type BagsLike = Bags | Sequence[ArrayLike]
