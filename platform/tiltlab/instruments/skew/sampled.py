"""Sampled answers, from local weights or an endpoint: the mean of the replies that can be read."""

import pandas as pd

from tiltlab.feedback.numbers import read_answer
from tiltlab.lm.sampler import Query, Sampler


def sampled_answers(
    sampler: Sampler, questions: pd.DataFrame, samples: int, max_tokens: int, concurrency: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The `mean` answer to each (prompt, temperature) with the share read as its `mass`; and every reply."""
    queries = [
        Query(prompt, float(temperature), max_tokens, draw)
        for prompt, temperature in zip(questions.prompt, questions.temperature, strict=True)
        for draw in range(samples)
    ]
    replies = sampler.replies(queries, concurrency)
    table = pd.concat([pd.DataFrame(queries).drop(columns="max_tokens"), pd.DataFrame(replies)], axis=1)
    table["answer"] = pd.Series([read_answer(reply.text, reply.cut_off) for reply in replies], dtype=float)
    asked = table.groupby(["prompt", "temperature"])
    answers = {
        "mean": asked.answer.mean(),
        "mass": asked.answer.count() / samples,
        "failure": asked.failure.max(),
    }
    return pd.DataFrame(answers), table
