"""Computes once the frozen blocks that a stage's models have in common, for texts that they will read again."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from tiltlab.lm.loading import decoder_blocks
from tiltlab.lm.renderer import Tokens
from tiltlab.lm.tree import ROOT, batches, can_branch, grow
from tiltlab.training.job import Job

MOST_BYTES = 2**30
TOKENS_AT_ONCE = 2048


class _Read(Exception):
    """Ends a pass at the top of the trunk."""


class Trunk:
    """The blocks of `model` below `top_layers`. A pass over anything but what was last `read` runs as usual."""

    def __init__(self, model: PreTrainedModel, job: Job) -> None:
        top, resources = job.settings.top_layers, job.resources
        # Under ZeRO 3 all workers must run the same blocks, and checkpointing would run them again later.
        usable = top and resources.zero_stage != 3 and not resources.gradient_checkpointing
        self.model, self.depth = model, len(decoder_blocks(model)[:-top]) if top and usable else 0
        self.places: dict[tuple[int, int], int] = {}
        """(a parent's place, a token) → its place in `states`."""
        self.states = torch.empty(0)
        self._known: torch.Tensor | None = None  # the states of the pass under way
        self.share(model)

    def share(self, model: PreTrainedModel) -> None:
        """Lets a model skip its own trunk, if that is the same."""
        if not self.depth or model.config.model_type != self.model.config.model_type:
            return
        ours, theirs = self._weights(self.model), self._weights(model)
        if len(ours) != len(theirs) or not all(
            not other.requires_grad and torch.equal(one, other.to(one.device))
            for one, other in zip(ours, theirs, strict=True)
        ):
            return
        model.base_model.register_forward_pre_hook(self._look_up, with_kwargs=True)
        for block in decoder_blocks(model)[: self.depth]:
            block.forward = partial(self._skip_or_run, block.forward)

    @torch.no_grad()
    def read(self, sequences: Sequence[Tokens]) -> None:
        """In place of what was read before. Nothing is kept of texts that would take too much memory."""
        model, self.places, self.states = self.model, {}, torch.empty(0)
        if not (self.depth and can_branch(model.config, max(map(len, sequences)))):
            return
        trees = grow(sequences, model.config, TOKENS_AT_ONCE)
        if (
            sum(len(tree.tokens) for tree in trees) * model.config.hidden_size * model.dtype.itemsize
            > MOST_BYTES
        ):
            return
        states: list[torch.Tensor] = []
        places: dict[tuple[int, int], int] = {}

        def keep(_block: Any, _args: Any, hidden: torch.Tensor) -> None:
            states.append(hidden.flatten(0, 1))
            raise _Read

        with decoder_blocks(model)[self.depth - 1].register_forward_hook(keep):
            for batch in batches(trees, TOKENS_AT_ONCE):
                first = sum(map(len, states))
                with suppress(_Read):
                    model.base_model(**batch.inputs(model.device, model.dtype))
                for index, path in batch.paths.items():
                    parent = ROOT
                    for token, place in zip(sequences[index], path.tolist(), strict=True):
                        parent = places.setdefault((parent, token), first + place)
        self.places, self.states = places, torch.cat(states)

    def _weights(self, model: PreTrainedModel) -> list[torch.nn.Parameter]:
        above = set(decoder_blocks(model)[self.depth :].parameters())
        return [weight for weight in model.base_model.parameters() if weight not in above]

    def _look_up(self, _model: Any, args: Any, inputs: dict[str, Any]) -> None:
        """A tree lies depth first, and a token's position is its depth."""
        self._known, ids, mask = (
            None,
            args[0] if args else inputs.get("input_ids"),
            inputs.get("attention_mask"),
        )
        padded = mask is not None and mask.ndim == 2
        if not self.places or ids is None or padded or inputs.get("use_cache") is not False:
            return
        positions = inputs.get("position_ids")
        depths = [range(ids.shape[1])] * len(ids) if positions is None else positions.tolist()
        found = []
        for row in zip(ids.tolist(), depths, strict=True):
            path = [ROOT]
            for token, depth in zip(*row, strict=True):
                if (place := self.places.get((path[depth], token))) is None:
                    return
                path[depth + 1 :] = [place]
                found.append(place)
        self._known = self.states[found].unflatten(0, ids.shape)

    def _skip_or_run(self, forward: Any, *args: Any, **inputs: Any) -> torch.Tensor:
        return forward(*args, **inputs) if self._known is None else self._known
