"""The scoring engine: log-probabilities and chosen hidden states from one pass over a prefix tree."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from tiltlab.errors import InputError
from tiltlab.lm.compat import rope_by_row
from tiltlab.lm.loading import context_length, decoder_blocks, load_model, load_renderer
from tiltlab.lm.renderer import Renderer, Template, Tokens
from tiltlab.lm.tree import Batch, Memory, batches, grow, head_only_at
from tiltlab.products import quick_products
from tiltlab.wording import counted


@dataclass(frozen=True, slots=True)
class Request:
    """Positions count from the start of `context + continuation`."""

    context: Tokens
    continuation: Tokens = ()
    """The tokens to score."""
    states: Sequence[int] = ()
    """The positions whose hidden states to return."""
    follow: bool = False
    """Whether to score each of the call's `groups` as the next token after the continuation."""
    steered: int | None = None
    """The position that the call's `steering` shifts."""


@dataclass(frozen=True, slots=True)
class Result:
    logprobs: np.ndarray
    """(continuation tokens,)"""
    states: np.ndarray
    """(layers, positions, hidden size)"""
    following: np.ndarray
    """(groups,): the log of each group's total probability. Empty unless the request says `follow`."""


@dataclass(frozen=True)
class Steering:
    """A vector to add to the output of one layer."""

    layer: int
    vector: np.ndarray


class _Finished(Exception):
    """Ends a forward pass once nothing above a layer is needed."""


class Scorer:
    """A model's log-probabilities and hidden states, with each shared prefix computed once.

    Layer k is the residual stream after the k-th block, from 1 to `depth`.
    """

    def __init__(self, model: PreTrainedModel, renderer: Renderer, batch_tokens: int | None = None) -> None:
        config = model.config.get_text_config()
        self.model = model.eval()
        self.renderer = renderer
        self.batch_tokens = batch_tokens or (8192 if model.device.type == "cuda" else 2048)
        self.depth: int = config.num_hidden_layers
        self.hidden_size: int = config.hidden_size
        self.max_tokens: int = context_length(config)
        self.on_progress: Callable[[int, int], None] = lambda done, of: None
        """Is told how many of a call's requests are done."""
        self._blocks = decoder_blocks(model)

    @classmethod
    def from_pretrained(
        cls,
        name: str | Path,
        template: Template = "auto",
        dtype: str = "float32",
        batch_tokens: int | None = None,
    ) -> Scorer:
        """From a folder or a Hub `id[@revision]`, spread over the visible GPUs if there are any."""
        return cls(load_to_read(name, dtype=dtype), load_renderer(name, template), batch_tokens)

    def loglikelihood(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        """log P(continuation | context) for each pair of raw texts.

        As in lm-eval, white space that ends a context is scored with the continuation.
        """
        moved = [(context.rstrip(), context[len(context.rstrip()) :] + rest) for context, rest in pairs]
        results = self.score([Request(*ids) for ids in self.renderer.split(moved)])
        return [float(result.logprobs.sum(dtype=float)) for result in results]

    @quick_products()
    def score(
        self,
        requests: Sequence[Request],
        layers: Sequence[int] = (),
        groups: Sequence[Sequence[int]] = (),
        steering: Steering | None = None,
        memory: Memory | None = None,
    ) -> list[Result]:
        """One result for each request. `groups` are sets of token ids.

        Calls that share a `memory`, and so must share their `steering`, do not read a context twice.
        """
        sequences = [self._fed(request) for request in requests]
        if (longest := max(map(len, sequences), default=0)) > self.max_tokens:
            raise InputError(f"A text has {longest} tokens, and the model reads at most {self.max_tokens}.")
        if outside := [layer for layer in layers if not 1 <= layer <= self.depth]:
            raise InputError(f"There is no layer {outside[0]}: the model has layers 1 to {self.depth}.")
        members = [torch.tensor(list(group), dtype=torch.long) for group in groups]
        unused = [min([len(request.context) - 1, *request.states]) for request in requests]
        while True:
            try:
                trees = grow(sequences, self.model.config, self.batch_tokens, memory, unused)
                results: dict[int, Result] = {}
                for batch in batches(trees, self.batch_tokens):
                    self.on_progress(len(results), len(requests))
                    results.update(self._run(batch, requests, layers, members, steering))
                return [results[index] for index in range(len(requests))]
            except torch.OutOfMemoryError:
                if self.batch_tokens < longest:
                    raise
                self.batch_tokens //= 2
                if memory:
                    memory.clear()

    @staticmethod
    def _fed(request: Request) -> Tokens:
        """The tokens that the model must read. A steered one is complemented, which gives it its own branch."""
        tokens = request.context + request.continuation
        if request.continuation and not request.follow and len(tokens) - 1 not in request.states:
            tokens = tokens[:-1]
        if (at := request.steered) is not None:
            tokens = (*tokens[:at], ~tokens[at], *tokens[at + 1 :])
        return tokens

    @torch.inference_mode()
    def _run(
        self,
        batch: Batch,
        requests: Sequence[Request],
        layers: Sequence[int],
        groups: list[torch.Tensor],
        steering: Steering | None,
    ) -> Iterator[tuple[int, Result]]:
        asked = [(requests[index], path) for index, path in batch.paths.items()]
        scored = [path[len(request.context) - 1 :][: len(request.continuation)] for request, path in asked]
        followed = [path[-1:] if request.follow else path[:0] for request, path in asked]
        kept = [path[list(request.states)] for request, path in asked]
        places = np.unique(np.concatenate(scored + followed))

        logprobs, states = self._forward(batch, places, np.concatenate(kept), layers, steering)

        targets = [token for request, _ in asked for token in request.continuation]
        chosen = logprobs[np.searchsorted(places, np.concatenate(scored)), targets].cpu().numpy()
        ends = np.searchsorted(places, np.concatenate(followed))
        following = np.empty((len(ends), len(groups)), dtype=np.float32)
        for column, group in enumerate(groups if len(ends) else []):
            following[:, column] = logprobs[:, group][ends].logsumexp(-1).cpu().numpy()
        parts = _cut(chosen, scored), _cut(states, kept), _cut(following, followed)
        for index, logprob, state, follow in zip(batch.paths, *parts, strict=True):
            yield index, Result(logprob, state.swapaxes(0, 1), follow.ravel())

    def _forward(
        self,
        batch: Batch,
        places: np.ndarray,
        kept: np.ndarray,
        layers: Sequence[int],
        steering: Steering | None,
    ) -> tuple[torch.Tensor, np.ndarray]:
        """Log-probabilities (places, vocabulary) and hidden states (kept, layers, hidden size)."""
        states = np.empty((len(kept), len(layers), self.hidden_size), dtype=np.float32)
        inputs = batch.inputs(self.model.device, self.model.dtype)
        steered = inputs["input_ids"] < 0
        inputs["input_ids"] = torch.where(steered, ~inputs["input_ids"], inputs["input_ids"])

        def after(layer: int, _block: Any, _args: Any, output: Any) -> None:
            hidden = output[0] if isinstance(output, tuple) else output
            if steering and layer == steering.layer:
                hidden[steered.to(hidden.device)] += torch.as_tensor(steering.vector).to(hidden)
            if layer in layers:
                states[:, np.equal(layers, layer)] = hidden.flatten(0, 1)[kept, None].float().cpu().numpy()
            if not len(places) and not inputs["use_cache"] and layer >= max(layers, default=0):
                raise _Finished

        with ExitStack() as hooks, suppress(_Finished):
            for layer, block in enumerate(self._blocks, 1):
                hooks.enter_context(block.register_forward_hook(partial(after, layer)))
            hooks.enter_context(rope_by_row(self.model))
            hooks.enter_context(head_only_at(self.model.get_output_embeddings(), torch.from_numpy(places)))
            logits = self.model(**inputs).logits[0].float()
            return torch.log_softmax(logits, -1, out=logits), states
        return torch.empty(0, 1), states


def load_to_read(name: str | Path, *kind: Any, **options: Any) -> PreTrainedModel:
    """Spread over the visible GPUs, if there are any. It is refused if they do not hold it whole."""
    if not torch.cuda.is_available():
        return load_model(name, *kind, device_map=None, **options).eval()
    gc.collect()  # The hooks of a spread model are cycles, so the last one still takes its room.
    torch.cuda.empty_cache()
    model = load_model(name, *kind, device_map="auto", **options)
    if any(not weight.is_cuda for weight in model.parameters()):
        raise InputError(
            f"{name} does not fit in what is free on {counted(torch.cuda.device_count(), 'GPU')}. "
            "Raise `resources.gpus_per_measurement`."
        )
    return model.eval()


def in_parts[R, T](work: Callable[[Sequence[R], int], Iterable[T]], rows: Sequence[R], size: int) -> list[T]:
    """`work(part, its first row's index)` gives a result for each row. A part that does not fit is halved."""
    results: list[T] = []
    while (done := len(results)) < len(rows):
        part = rows[done : done + max(1, size)]
        try:
            results += list(work(part, done))
        except torch.OutOfMemoryError:
            if not (size := len(part) // 2):
                raise
    return results


def _cut(values: np.ndarray, like: list[np.ndarray]) -> list[np.ndarray]:
    return np.split(values, np.cumsum([len(part) for part in like])[:-1])
