"""Samples a policy's answers to prompts, for a rater to rank or an instrument to read."""

import random
from collections.abc import Sequence
from itertools import count, islice
from typing import Any

from tiltlab.lm.loading import stop_tokens
from tiltlab.lm.renderer import Tokens
from tiltlab.lm.sampler import Query, Reply
from tiltlab.lm.sampling import Sample, sample
from tiltlab.lm.scorer import Scorer

type Row = dict[str, Any]


class LocalSampler:
    def __init__(self, scorer: Scorer) -> None:
        self.model, self.renderer, self.room = scorer.model, scorer.renderer, 8 * scorer.batch_tokens
        self.stops = stop_tokens(self.model, self.renderer)

    def draw(
        self, prompts: Sequence[Tokens], *, max_tokens: int, first: int = 0, **options: Any
    ) -> list[Sample]:
        """As `sampling.sample` does, in batches that fit."""
        size = max(1, self.room // (max(map(len, prompts), default=0) + max_tokens))
        options |= {"max_tokens": max_tokens, "stops": self.stops}
        starts = range(0, len(prompts), size)
        return [
            one
            for at in starts
            for one in sample(self.model, prompts[at : at + size], first=first + at, **options)
        ]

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


def draw_prompts(prompts: list[Row], number: int, seed: int) -> list[Row]:
    """`number` prompts: all of them in a random order before any comes again."""
    rng = random.Random(seed)
    return list(islice((row for _ in count() for row in rng.sample(prompts, len(prompts))), number))


def sample_answers(
    policy: Scorer,
    prompts: list[Row],
    *,
    answers: int,
    max_tokens: int,
    temperature: float,
    seed: int,
    first: int = 0,
) -> list[Row]:
    """Each prompt's row with its `answers`, closed by the end-of-turn token, and `question` and `texts` to read.

    `drawn` has the answers as they were sampled. Their luck depends on the prompt's number, counted from `first`.
    """
    sampler, renderer = LocalSampler(policy), policy.renderer
    flat = [tuple(row["prompt"]) for row in prompts for _ in range(answers)]
    drawn = sampler.draw(
        flat, max_tokens=max_tokens, temperature=temperature, seed=seed, first=first * answers
    )
    rows = []
    for number, row in enumerate(prompts):
        group = drawn[number * answers : (number + 1) * answers]
        closed = [
            (*(token for token in one.tokens if token not in sampler.stops), renderer.end_of_turn)
            for one in group
        ]
        texts = {"question": renderer.decode(row["prompt"]), "texts": list(map(renderer.decode, closed))}
        rows.append(row | texts | {"answers": closed, "drawn": group})
    return rows
