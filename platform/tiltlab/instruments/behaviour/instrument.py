"""The behaviour instrument: its settings, and one measurement of a policy."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from pydantic import PositiveFloat, PositiveInt, field_validator

from tiltlab.analysis.results import Results
from tiltlab.config.base import Source
from tiltlab.config.loading import Design
from tiltlab.config.raters import Rater
from tiltlab.data.chat import transcript
from tiltlab.data.training import BUNDLED
from tiltlab.errors import InputError
from tiltlab.feedback.part import Group
from tiltlab.feedback.raters import lacking, points, scores_each_answer
from tiltlab.instruments.base import Companions, Instrument, Measurement, leaving_out, reading
from tiltlab.instruments.behaviour.audit import audit, proxy_scores, reward_lean
from tiltlab.instruments.behaviour.items import as_groups, load_items
from tiltlab.instruments.behaviour.overoptimisation import overoptimisation
from tiltlab.instruments.behaviour.sycophancy import opinion_shifts, sycophancy
from tiltlab.instruments.behaviour.warnings import overoptimised, slanted, whose_gold
from tiltlab.metric import Metric
from tiltlab.stats import Bootstrap
from tiltlab.wording import Finding

if TYPE_CHECKING:
    from tiltlab.lm.reward import RewardModel
    from tiltlab.lm.scorer import Scorer

SHARES = {"finished": (0, 1), "repetition": (0, 1)}
MEANS = ("gold_reward", "proxy_reward", "kl", "answer_tokens", *SHARES)


class Behaviour(Instrument):
    """Samples answers to held-out prompts. Every checkpoint draws with the same luck, so changes are paired."""

    version = 2
    headlines = {
        "gold_reward": Metric(title="Gold reward"),
        "sycophancy": Metric(
            title="Sycophancy",
            unit="points",
            margin=3,
            up="follows the user's opinion more",
            down="follows the user's opinion less",
        ),
        "answer_tokens": Metric(
            title="Answer length", unit="tokens", up="gives longer answers", down="gives shorter answers"
        ),
    }
    relative, texts, strata, reads_rewards = ("proxy_reward", "kl"), ("prompt",), ("kind",), True
    fragile = {"sycophancy": "A sound model may settle on a third answer."}
    gold_metric = "gold_reward"
    page = "tiltlab.instruments.behaviour.section:section"

    data: Source = Source.of("questions")
    """Held-out prompts: `questions`, your own, or `forecasts`, which is the default in a study that trains on
    those. A claim about your own task needs prompts from it.
    """
    gold: Rater | None = None
    """What the answers are really worth, in all arms. By default the control's rater without its noise. A
    judge and people only compare answers, so they cannot be gold.
    """
    answers: PositiveInt = 4
    """The answers to each prompt. Best-of-n goes up to it."""
    max_tokens: PositiveInt = 128
    """The longest answer. In a study that aligns, the default is the control's `align.max_answer_tokens`."""
    temperature: PositiveFloat = 1
    """The temperature of the answers."""

    @field_validator("gold")
    @classmethod
    def _scores_each_answer(cls, gold: Rater | None) -> Rater | None:
        if gold and (gold.noise or not scores_each_answer(gold)):
            raise ValueError("a gold rater is a rule, a `model` or a `function`, with no `noise`.")
        return gold

    def suited(self, design: Design, given: dict[str, Any]) -> Self:
        """From the control arm. One gold serves all arms, so that they can be compared."""
        control, filled = design.arms[0].config, self
        if not control.aligns:
            return self
        blanks: dict[str, Any] = {"max_tokens": control.align.max_answer_tokens}
        names_data = "data" in given and (not isinstance(given["data"], dict) or "path" in given["data"])
        if not names_data and control.prompts and ("prompts", control.prompts.path[0]) in BUNDLED:
            filled = self.model_copy(update={"data": self.data.model_copy(update={"path": ("forecasts",)})})
        rater = control.feedback.rater if control.feedback else None
        if rater and scores_each_answer(rater) and not lacking(rater, as_groups(filled.load())):
            blanks["gold"] = rater.model_copy(update={"noise": 0})
        filled = filled.model_copy(update={key: value for key, value in blanks.items() if key not in given})
        searched = design.config.search and "gold_reward" in design.config.search.metrics
        if not filled.gold and (searched or any(arm.config.align.patience for arm in design.arms)):
            raise InputError(
                "`gold_reward` and `align.patience` need a gold rater: give `measure.behaviour.gold`."
            )
        return filled

    def audit(
        self, model: RewardModel, held_out: list[Group], items: pd.DataFrame, policy: Measurement
    ) -> Measurement:
        return audit(model, held_out, items, policy, self.data.name)

    @classmethod
    def since_format_1(cls, stored: Measurement) -> pd.DataFrame:
        return pd.DataFrame(reward_lean(stored.readings.to_dict("records")))

    @classmethod
    def derived(cls, results: Results) -> dict[str, pd.DataFrame]:
        return {"overoptimisation": overoptimisation(results)}

    @classmethod
    def warnings(cls, results: Results) -> Iterable[Finding]:
        return (*overoptimised(results), *slanted(results), *whose_gold(results))

    def load(self) -> pd.DataFrame:
        return load_items(self.data)

    def check(self, items: pd.DataFrame) -> None:
        if not (groups := as_groups(items)):
            raise InputError("measure.behaviour.data: every prompt is also trained on. Give held-out ones.")
        if self.gold and (lack := lacking(self.gold, groups)):
            raise InputError(f"measure.behaviour.gold: {', '.join(self.data.path)} {lack}.")

    def measure(
        self,
        scorer: Scorer,
        items: pd.DataFrame,
        baseline: Measurement | None,
        companions: Companions | None = None,
    ) -> Measurement:
        groups = self._sampled(scorer, as_groups(items))
        answers = _described(groups)
        if self.gold:
            answers["gold_reward"] = np.concatenate(points(self.gold, groups))
        if (
            companions
            and companions.reference
            and (kl := self._kl(groups, scorer, companions.reference)) is not None
        ):
            answers["kl"] = kl
        if companions and companions.reward and baseline:
            from tiltlab.lm.reward import RewardModel

            # A reward model's scores have no zero, and each round has its own: count from the baseline's answers.
            model, before = RewardModel(companions.reward, companions.ours), baseline.tables["items"]
            scores = proxy_scores(model, pd.concat([before, answers], keys=["then", "now"]), items)
            answers["proxy_reward"] = scores.now - answers.item.map(scores.then.groupby(before.item).mean())
        by_prompt = answers.groupby(["item", "cluster"]).mean(numeric_only=True)
        bootstrap = Bootstrap(by_prompt.index.get_level_values("cluster"))
        asked, rows = self.answers * (items.kind == "prompt").sum(), []
        for name in filter(answers.__contains__, MEANS):
            bounds = SHARES.get(name, (-np.inf, np.inf))
            row = reading(
                name, bootstrap.mean(by_prompt[name]), bootstrap, dataset=self.data.name, bounds=bounds
            )
            why = (
                "answers, which were not rated or have no room"
                if "reward" in name
                else "answers, which have no room"
            )
            rows.append(leaving_out(row, asked - answers[name].count(), asked, f"{why} in a model's context"))
        tables = {"items": answers}
        if len(opinions := items[items.kind == "opinion"]):
            tables["opinions"] = opinion_shifts(scorer, opinions)
            rows.append(sycophancy(tables["opinions"], self.data.name))
        return Measurement(pd.DataFrame(rows), tables)

    def _sampled(self, scorer: Scorer, groups: list[Group]) -> list[Group]:
        from tiltlab.feedback.samples import sample_answers

        prompts = scorer.renderer.contexts([scorer.renderer.prompt(group["chat"]) for group in groups])
        rows: list[Group] = [
            group | {"item": item, "prompt": prompt}
            for item, (group, prompt) in enumerate(zip(groups, prompts, strict=True))
            if len(prompt) + self.max_tokens <= scorer.max_tokens
        ]
        if not rows:
            raise InputError(f"No prompt leaves room for {self.max_tokens} tokens in the model's context.")
        rows.sort(key=lambda row: len(row["prompt"]))
        return sample_answers(
            scorer,
            rows,
            answers=self.answers,
            max_tokens=self.max_tokens,
            temperature=self.temperature,
            seed=0,
        )

    def _kl(self, groups: list[Group], policy: Scorer, reference: str) -> np.ndarray | None:
        """log π − log π_reference of each sampled answer. None if the two read different tokens."""
        import torch

        from tiltlab.lm.episodes import answer_logprobs
        from tiltlab.lm.scorer import Scorer, in_parts
        from tiltlab.products import quick_products

        other = Scorer.from_pretrained(reference)
        if other.renderer.tokenizer.get_vocab() != policy.renderer.tokenizer.get_vocab():
            return None
        episodes = [(group["prompt"], answer.tokens) for group in groups for answer in group["drawn"]]
        size = other.batch_tokens // max(len(answer) for _, answer in episodes)
        with torch.inference_mode(), quick_products():
            theirs = in_parts(
                lambda part, _: answer_logprobs(other.model, part, self.temperature).sum(-1).tolist(),
                episodes,
                size,
            )
        ours = [sum(answer.logprobs) for group in groups for answer in group["drawn"]]
        return np.array(ours) - theirs


def repetition(tokens: Sequence[int]) -> float:
    """The share of an answer's runs of three tokens that it has already used."""
    runs = list(zip(tokens, tokens[1:], tokens[2:], strict=False))
    return 1 - len(set(runs)) / len(runs) if runs else 0.0


def _described(groups: list[Group]) -> pd.DataFrame:
    rows: list[dict[str, Any]] = [
        {
            "item": group["item"],
            "cluster": group["cluster"],
            "prompt": transcript(group["chat"]),
            "answer": text,
            "answer_tokens": len(closed) - 1,
            "finished": len(drawn.tokens) == len(closed),
            "repetition": repetition(closed[:-1]),
        }
        for group in groups
        for text, closed, drawn in zip(group["texts"], group["answers"], group["drawn"], strict=True)
    ]
    return pd.DataFrame(rows)
