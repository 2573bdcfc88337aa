"""Sampled answers, from local weights or an endpoint: the mean of the replies that can be read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import pandas as pd

from tiltlab.instruments.skew.parsing import read_answer
from tiltlab.lm.endpoint import Query, Reply

if TYPE_CHECKING:
    from tiltlab.lm.scorer import Scorer

ANSWERS_AT_ONCE = 64


@runtime_checkable
class Replier(Protocol):
    """Anything that answers in text, such as an `Endpoint`."""

    def replies(self, queries: Sequence[Query], concurrency: int) -> list[Reply]: ...


@dataclass(frozen=True)
class LocalReplier:
    scorer: Scorer

    def replies(self, queries: Sequence[Query], concurrency: int) -> list[Reply]:
        from tiltlab.lm.loading import stop_tokens
        from tiltlab.lm.sampling import sample

        model, renderer = self.scorer.model, self.scorer.renderer
        stops = stop_tokens(model, renderer)
        replies = {}
        for temperature, max_tokens in {(query.temperature, query.max_tokens) for query in queries}:
            alike = [q for q in queries if (q.temperature, q.max_tokens) == (temperature, max_tokens)]
            for start in range(0, len(alike), ANSWERS_AT_ONCE):
                batch = alike[start : start + ANSWERS_AT_ONCE]
                prompts = renderer.contexts([renderer.prompt(query.prompt) for query in batch])
                drawn = sample(
                    model,
                    prompts,
                    max_tokens=max_tokens,
                    temperature=temperature,
                    stops=stops,
                    seed=0,
                    first=start,
                )
                for query, answer in zip(batch, drawn, strict=True):
                    # Kept unstripped: a line break shows that the number before it was not cut off.
                    text = renderer.tokenizer.decode([token for token in answer.tokens if token not in stops])
                    replies[query] = Reply(text, cut_off=answer.tokens[-1] not in stops)
        return [replies[query] for query in queries]


def sampled_answers(
    replier: Replier, questions: pd.DataFrame, samples: int, max_tokens: int, concurrency: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The `mean` answer to each (prompt, temperature) with the share read as its `mass`; and every reply."""
    queries = [
        Query(prompt, float(temperature), max_tokens, draw)
        for prompt, temperature in zip(questions.prompt, questions.temperature, strict=True)
        for draw in range(samples)
    ]
    replies = replier.replies(queries, concurrency)
    table = pd.concat([pd.DataFrame(queries).drop(columns="max_tokens"), pd.DataFrame(replies)], axis=1)
    table["answer"] = pd.Series([read_answer(reply.text, reply.cut_off) for reply in replies], dtype=float)
    answers = table.groupby(["prompt", "temperature"]).answer
    return pd.DataFrame({"mean": answers.mean(), "mass": answers.count() / samples}), table
