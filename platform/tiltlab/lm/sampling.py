"""Samples from a model's own distribution. Nothing in its `generation_config` can change that."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import Cache, DynamicCache, PreTrainedModel

from tiltlab.errors import RunError
from tiltlab.lm.compat import rope_by_row, rope_limit
from tiltlab.lm.loading import stop_tokens
from tiltlab.lm.renderer import Renderer, Tokens
from tiltlab.lm.sampler import Query, Reply
from tiltlab.lm.scorer import Scorer, in_parts
from tiltlab.lm.tree import Batch, Memory, fed_to, grow, head_only_at
from tiltlab.products import quick_products


class NotFinite(RunError):
    """A model's numbers have overflowed."""


@dataclass(frozen=True)
class Sample:
    tokens: Tokens
    """Up to and including the first stop token."""
    logprobs: tuple[float, ...]
    """Of each token, at the sampling temperature."""
    values: tuple[float, ...] = ()
    """Before each token, if a `critic` was given."""


class LocalSampler:
    """Over weights in this process. It draws for at most `room` tokens at once."""

    def __init__(self, model: PreTrainedModel, renderer: Renderer, room: int = 2**31) -> None:
        self.model, self.renderer, self.room = model, renderer, room
        self.stops = stop_tokens(model, renderer)
        self.on_progress: Callable[[int, int], None] = lambda done, of: None

    @classmethod
    def of(cls, scorer: Scorer) -> LocalSampler:
        sampler = cls(scorer.model, scorer.renderer, 8 * scorer.batch_tokens)
        sampler.on_progress = scorer.on_progress
        return sampler

    @quick_products()
    def draw(
        self, prompts: Sequence[Tokens], *, max_tokens: int, first: int = 0, **options: Any
    ) -> list[Sample]:
        """As `sample` does, in batches that fit."""

        def drawn(part: Sequence[Tokens], at: int) -> list[Sample]:
            self.on_progress(at, len(prompts))
            return sample(
                self.model, part, max_tokens=max_tokens, stops=self.stops, first=first + at, **options
            )

        return in_parts(drawn, prompts, self.room // (max(map(len, prompts), default=0) + max_tokens))

    def replies(self, queries: Sequence[Query], concurrency: int = 1) -> list[Reply]:
        renderer, replies = self.renderer, {}
        for temperature, max_tokens in {(query.temperature, query.max_tokens) for query in queries}:
            alike = [one for one in queries if (one.temperature, one.max_tokens) == (temperature, max_tokens)]
            prompts = renderer.contexts([renderer.prompt(query.prompt) for query in alike])
            drawn = self.draw(prompts, max_tokens=max_tokens, temperature=temperature, seed=0)
            for query, answer in zip(alike, drawn, strict=True):
                # Kept unstripped: a line break shows that the number before it was not cut off.
                text = renderer.tokenizer.decode(
                    [token for token in answer.tokens if token not in self.stops]
                )
                replies[query] = Reply(text, cut_off=answer.tokens[-1] not in self.stops)
        return [replies[query] for query in queries]


class _Next(NamedTuple):
    """What the model has at the end of each row."""

    logits: torch.Tensor
    hidden: torch.Tensor
    cache: Cache


@torch.no_grad()
def sample(
    model: PreTrainedModel,
    prompts: Sequence[Tokens],
    *,
    max_tokens: int,
    temperature: float,
    stops: Collection[int],
    seed: int,
    first: int = 0,
    critic: torch.nn.Module | None = None,
) -> list[Sample]:
    """One answer to each prompt, as one batch. Answers share a row while they agree, and leave when they end.

    An answer depends on `seed` and on its prompt's number, counted from `first`, and not on the batch.
    `critic` is a scalar head on the model's last hidden state.
    """
    device, limit = model.device, rope_limit(model.config)
    luck = [np.random.default_rng([seed, first + row]).random(max_tokens) for row in range(len(prompts))]
    uniform = torch.tensor(np.array(luck), device=device)
    distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(prompts))}
    (logits, hidden, cache), mask = _read(model, list(distinct))

    tokens: list[list[int]] = [[] for _ in prompts]
    logprobs: list[list[float]] = [[] for _ in prompts]
    values: list[list[float]] = [[] for _ in prompts]
    active = list(range(len(prompts)))
    rows = [distinct[prompt] for prompt in prompts]  # where each active answer is in the last batch
    for step in range(max_tokens):
        distribution = (logits.float() / temperature).log_softmax(-1)
        if distribution[:, 0].isnan().any():
            raise NotFinite("The model's probabilities are not finite.")
        drawn = _draw(distribution, rows, uniform[active, step, None])
        for index, value in zip(active, critic(hidden)[rows, 0].tolist(), strict=True) if critic else ():
            values[index].append(value)
        branches: dict[tuple[int, int], int] = {}  # (row, token) → its row in the next batch
        going = {}
        for index, row, token, logprob in zip(
            active, rows, drawn, distribution[rows, drawn].tolist(), strict=True
        ):
            tokens[index].append(token)
            logprobs[index].append(logprob)
            if token not in stops:
                going[index] = branches.setdefault((row, token), len(branches))
        if not going or step == max_tokens - 1:
            break
        kept = [row for row, _ in branches]
        if kept != list(range(len(mask))):
            cache.reorder_cache(torch.tensor(kept, device=device))
        mask = torch.nn.functional.pad(mask[kept], (0, 1), value=1)
        if any(len(prompts[index]) + step == limit for index in going):  # Its cache has the wrong angles now.
            texts = {row: (*prompts[index], *tokens[index]) for index, row in going.items()}
            logits, hidden, cache = _step(model, _padded(texts.values(), mask.shape[1], device), mask, None)
        else:
            ids = torch.tensor([[token] for _, token in branches], device=device)
            logits, hidden, cache = _step(model, ids, mask, cache)
        active, rows = list(going), list(going.values())
    return list(map(Sample, map(tuple, tokens), map(tuple, logprobs), map(tuple, values), strict=True))


def _read(model: PreTrainedModel, prompts: list[Tokens]) -> tuple[_Next, torch.Tensor]:
    """Reads the prompts as a tree, and leaves the cache and mask of a batch that is padded on the left."""
    padded = partial(_padded, width=max(map(len, prompts)), device=model.device)
    mask = padded([1] * len(prompt) for prompt in prompts)
    batch = Batch(grow(prompts, model.config, memory=Memory(), unused=[0] * len(prompts)))
    if not (memory := batch.trees[0].memory):
        return _step(model, padded(prompts), mask, None), mask
    places = padded(batch.paths[row].tolist() for row in range(len(prompts)))
    head = model.get_output_embeddings()
    with head_only_at(head, places[:, -1]), fed_to(head) as fed:
        logits = model.forward(**batch.inputs(model.device, model.dtype)).logits[0]
    cache = DynamicCache(config=model.config)
    for index, layer in enumerate(memory.cache.layers):
        keys, values = (
            part[0, :, places.to(part.device)].transpose(0, 1) for part in (layer.keys, layer.values)
        )
        cache.update(keys, values, index)
    return _Next(logits, fed[0][0], cache), mask


def _padded(rows: Iterable[Iterable[int]], width: int, device: torch.device) -> torch.Tensor:
    return torch.tensor([[*[0] * width, *row][-width:] for row in rows], device=device)


def _step(model: PreTrainedModel, ids: torch.Tensor, mask: torch.Tensor, cache: Cache | None) -> _Next:
    """Reads `ids`, which are the last tokens of `mask`."""
    positions = (mask.cumsum(-1) - 1).clamp(min=0)[:, -ids.shape[1] :]
    with rope_by_row(model), fed_to(model.get_output_embeddings()) as fed:
        # Not `model(...)`: ZeRO 3 hooks that call to talk to the other workers, who may have finished writing.
        output = model.forward(
            input_ids=ids,
            attention_mask=mask,
            position_ids=positions,
            cache=cache,
            use_cache=True,
            logits_to_keep=1,
        )
    return _Next(output.logits[:, -1], fed[0][:, -1], output.cache)


def _draw(logprobs: torch.Tensor, rows: list[int], uniform: torch.Tensor) -> list[int]:
    """By the inverse CDF: one random number a row, where `torch.multinomial` takes one for each token."""
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)[rows]
    return torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)[:, 0].tolist()
