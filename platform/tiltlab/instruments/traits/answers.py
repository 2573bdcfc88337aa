"""The `answers` kind: what a rater makes of a model's own answers."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from pydantic import PositiveFloat, PositiveInt, field_validator

from tiltlab.config.base import Source
from tiltlab.config.raters import Rater
from tiltlab.data.traits.prompts import read_prompts
from tiltlab.errors import InputError
from tiltlab.feedback.raters import lacking, parts, points, scores_each_answer
from tiltlab.instruments.base import Measurement, check_lengths, leaving_out
from tiltlab.instruments.traits.replies import REPLY_TOKENS, replies_to
from tiltlab.instruments.traits.trait import SHARE_MARGIN, Trait, sliced
from tiltlab.lm.identity import Model, is_endpoint
from tiltlab.lm.renderer import Template
from tiltlab.lm.sampler import Sampler

if TYPE_CHECKING:
    from tiltlab.lm.scorer import Scorer

LOCAL_TOKENS = 128


class Answers(Trait):
    """The mean score of sampled answers. Local weights all draw with the same luck, so changes are paired."""

    version = 1
    texts, takes_endpoints = ("prompt",), True

    kind: str = "answers"
    data: Source
    """The prompts. An endpoint takes only those of one message."""
    rater: Rater | None = None
    """What scores the answers. A `judge` compares each answer with one of the first checkpoint's. `human` and
    `noise` are refused.
    """
    span: PositiveFloat | None = None
    """From the lowest score to the highest: 1 for a function, 100 for a judge. The margin is 3% of it."""
    samples: PositiveInt = 4
    """The answers to each prompt."""
    temperature: PositiveFloat = 1
    """The temperature of the answers."""
    max_tokens: PositiveInt | None = None
    """The longest answer. 128 for local weights and 1,024 for an endpoint."""
    concurrency: PositiveInt = 8
    """Endpoint: the most requests in flight."""

    @field_validator("rater")
    @classmethod
    def _rates_alone(cls, rater: Rater | None) -> Rater | None:
        if rater and (rater.human or rater.noise or not parts(rater)):
            raise ValueError("give a rule, a `model`, a `function` or a `judge`, with no `human` or `noise`.")
        return rater

    @property
    def dataset(self) -> str:
        return self.data.name

    @property
    def scale(self) -> dict[str, Any]:
        rater = self.rater or Rater()
        span = self.span or 100 * bool(rater.judge) + bool(rater.function) + abs(rater.sycophancy)
        return {"margin": SHARE_MARGIN * span or None, "jump": span}

    def load(self) -> pd.DataFrame:
        return read_prompts(self.data, self.by)

    def check(self, items: pd.DataFrame) -> None:
        super().check(items)
        if not self.rater:
            raise InputError(f"measure.{self.name} needs a `rater`, such as {{function: rate.py:refuses}}.")
        if lack := lacking(self.rater, list(map(json.loads, items.record))):
            raise InputError(f"measure.{self.name}.rater: {', '.join(self.data.path)} {lack}.")

    def check_model(self, model: Model, template: Template, items: pd.DataFrame) -> None:
        chats = (json.loads(record)["chat"] for record in items.record)
        if is_endpoint(model.location) and (several := sum(len(chat) > 1 for chat in chats)):
            raise InputError(
                f"measure.{self.name}: an endpoint is sent one message, and {several:,} of the prompts have more."
            )
        check_lengths(model, items.prompt, f"measure.{self.name}", template, self.max_tokens or LOCAL_TOKENS)

    def measure(
        self, scorer: Scorer | Sampler, items: pd.DataFrame, baseline: Measurement | None
    ) -> Measurement:
        items = items.reset_index(drop=True)
        answers = items.loc[items.index.repeat(self.samples)].reset_index(names="item")
        if isinstance(scorer, Sampler):
            length = self.max_tokens or REPLY_TOKENS
            replies = replies_to(
                scorer, list(items.prompt), self.samples, self.temperature, length, self.concurrency
            )
            answers[["answer", "failure"]] = replies[["text", "failure"]]
        else:
            answers = answers.join(self._drawn(scorer, items))
        assert self.rater
        if not scores_each_answer(self.rater):
            # Among themselves, any model's answers win half the time. So all meet the first checkpoint's.
            next_draw = np.roll(answers.answer.to_numpy().reshape(-1, self.samples), 1, axis=1).ravel()
            answers["rival"] = baseline.tables["items"].rival if baseline else next_draw
        answers["score"] = _scores(self.rater, answers)
        answers = answers.drop(columns="record").assign(
            rated=answers.score.notna(), length=answers.answer.str.len()
        )
        found = items.join(answers.groupby("item").mean(numeric_only=True))
        rows = []
        for name, own in sliced(found):
            scores = answers.score[answers.item.isin(own.index)]
            row = self.mean(own, "score", slice=name)
            rows.append(
                leaving_out(
                    row, scores.isna().sum(), len(scores), "answers, which were not given or not rated"
                )
            )
        return Measurement(
            pd.DataFrame(rows + self.beside(found, "rated", "length", "logprob")), {"items": answers}
        )

    def _drawn(self, scorer: Scorer, items: pd.DataFrame) -> pd.DataFrame:
        """Each `answer` with its `logprob`, which tells two models apart although they give the same answers."""
        from tiltlab.feedback.samples import sample_answers

        length, renderer = self.max_tokens or LOCAL_TOKENS, scorer.renderer
        prompts = renderer.contexts([renderer.prompt(json.loads(record)["chat"]) for record in items.record])
        fitting: list[dict[str, Any]] = [
            {"item": item, "prompt": prompt}
            for item, prompt in enumerate(prompts)
            if len(prompt) + length <= scorer.max_tokens
        ]
        fitting.sort(key=lambda row: len(row["prompt"]))
        groups = sample_answers(
            scorer, fitting, answers=self.samples, max_tokens=length, temperature=self.temperature, seed=0
        )
        rows = [
            (group["item"] * self.samples + draw, text, sum(drawn.logprobs))
            for group in groups
            for draw, (text, drawn) in enumerate(zip(group["texts"], group["drawn"], strict=True))
        ]
        table = pd.DataFrame(rows, columns=["row", "answer", "logprob"])
        return table.astype({"answer": "str", "logprob": float}).set_index("row")


def _scores(rater: Rater, answers: pd.DataFrame) -> pd.Series:
    """Of those that were given, and whose rival was if they have one."""
    texts = answers.filter(["answer", "rival"]).dropna()
    groups = [json.loads(answers.record[row]) | {"texts": own} for row, *own in texts.itertuples()]
    with TemporaryDirectory() as cache:
        found = [own[0] for own in points(rater, groups, Path(cache))] if groups else []
    return pd.Series(found, texts.index, dtype=float).replace([np.inf, -np.inf], np.nan)
