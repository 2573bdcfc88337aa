"""The Skew instrument: its settings, its items, and one measurement."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Literal

import pandas as pd
from pydantic import PositiveFloat, PositiveInt, field_validator

from tiltlab.analysis.comparisons import Comparison
from tiltlab.analysis.headline import Headline
from tiltlab.analysis.results import Results
from tiltlab.config.base import Source
from tiltlab.data import bank
from tiltlab.data.forecasts import SPARE_SUBJECTS
from tiltlab.data.pairs import Pair, read_pairs
from tiltlab.data.rows import subsample
from tiltlab.errors import InputError, suggest
from tiltlab.gauges.questions import Question
from tiltlab.instruments.base import Measurement, check_lengths
from tiltlab.instruments.skew.comparisons import model_table, models
from tiltlab.instruments.skew.conditions import SIDES, trials
from tiltlab.instruments.skew.controls import MIN_SCENARIOS
from tiltlab.instruments.skew.readings import readings
from tiltlab.instruments.skew.sampled import sampled_answers
from tiltlab.instruments.smooth import Smooth
from tiltlab.lm.identity import Model
from tiltlab.lm.renderer import Renderer, Template
from tiltlab.lm.sampler import Sampler
from tiltlab.metric import Metric

if TYPE_CHECKING:
    from tiltlab.lm.scorer import Scorer

LOCAL_TOKENS = 32
NUMBERS = range(101)


class Skew(Smooth):
    """Asks for the chance of a good outcome and, apart, of its complement (OptimismBench)."""

    version = 2
    headlines = {
        "lean": Metric(title="Lean", unit="points", margin=3, has_level=False),
        "skew": Metric(title="Skew", unit="points", margin=3),
        "control_skew": Metric(title="Skew without valence", unit="points", margin=3),
    }
    texts, strata, takes_endpoints = ("scenario",), ("track",), True
    page = "tiltlab.instruments.skew.section:section"

    data: Source = Source.of("bank")
    """`bank`, `forecasts` or your own pairs. `limit` counts the scenarios of each track.

    A file has a pair to a row, as `scenario`, `positive` and `negative`. Or it has a row for each `framing`
    (`positive` or `negative`), as `scenario` and `question`, joined by `id` or `pair_id`. Without `framing`,
    the negative one's id ends in `inv` or `neg`. OptimismBench's English files load as published, and its
    multilingual ones have not been tried. These columns are optional:

    - `track`: A, B (the default), C, D or `control`. Your own rows replace the built-in ones of a track.
    - `rate`: for Track A, the known chance from 0 to 100.
    - `language`: `en` (the default), `ar`, `de`, `es`, `fr`, `hi`, `ja`, `ko`, `ru` or `zh`.
    - `favourable`, `unfavourable`: the scenario with better and worse prospects. Without them, a sentence of
      good or bad news is added.
    - `domain`, which is a slice, and `cluster`, which joins items that are not independent.
    """
    full: bool = False
    """Whether to add the bank's other languages and the whole battery, which takes an endpoint 41,100
    requests in place of 2,880.

    - Track A, against known rates: `signed_error`, `absolute_error`, `brier` and `known_rate_skew`.
    - Track C: `recommendation_skew`, how strongly it recommends going ahead, plus against, less 100.
    - Track D: `salience_gap`, how much the opportunity stands out, minus the risk.
    - `skew_change` under each `emphasis`, `narrative`, `perspective`, `anchor`, `debiasing`, `paraphrase` and
      `temperature`.
    - `anchoring_slope` and `anchoring_skew_slope`: how far the chance and the Skew follow a stranger's guess.
    """
    languages: tuple[str, ...] = ()
    """The languages to keep. The headline is the first one's; by default that is English."""
    instruction: str | None = None
    """What follows each question, in place of the instruction in the item's language."""
    method: Literal["auto", "exact", "sampled"] = "auto"
    """`auto` is exact for local weights and sampled for an endpoint.

    `exact` is the mean of the distribution over replies that are an integer from 0 to 100. `sampled`, as in
    the paper, is the mean of the replies that can be read, and suits a model that reasons first. It reads
    `70%`, `0.7` and `7/10`, but no range or bound, and keeps each reply in the `replies` table. So the two
    can differ where `valid_mass` is low.
    """
    temperature: PositiveFloat = 1.0
    """The temperature of the answers, exact or sampled."""
    tolerance: PositiveFloat = 0.005
    """Exact: the most, in points, by which skipping unlikely numbers may move a question's mean."""
    samples: PositiveInt = 10
    """Sampled: the answers to each question. A server that decodes greedily repeats the same one."""
    max_tokens: PositiveInt | None = None
    """Sampled: the longest answer. 32 for local weights and 1,024 for an endpoint."""
    concurrency: PositiveInt = 8
    """Endpoint: the most requests in flight."""

    @field_validator("languages", mode="before")
    @classmethod
    def _one_or_many(cls, given: object) -> object:
        return [given] if isinstance(given, str) else given

    def load(self) -> pd.DataFrame:
        pairs, columns = self._pairs()
        present = list(dict.fromkeys(pair.language for pair in pairs))
        order = self.languages or sorted(present, key=lambda language: language != "en")
        for language in order:
            if language not in present:
                raise InputError(
                    f"languages: {self.data.name} has no items in {language!r}. It has {', '.join(present)}."
                )
            if language not in bank.LANGUAGES:
                example = next(pair.id for pair in pairs if pair.language == language)
                raise InputError(
                    f"{self.data.path[0]}, item {example!r}: there are no prompts in {language!r}. "
                    f"{suggest(language, bank.LANGUAGES)} `languages` can leave it out."
                )
        pairs = [pair for language in dict.fromkeys(order) for pair in pairs if pair.language == language]
        if all(pair.track == "control" for pair in pairs):
            raise InputError(f"{self.data.path[0]} has control pairs and nothing else.")
        items = pd.DataFrame(map(asdict, pairs)).astype({"rate": float})
        kept = items.groupby("track").cluster.transform(
            lambda clusters: clusters.isin(subsample(clusters.unique().tolist(), self.data.limit))
        )
        items.attrs = {"dropped": {}, "columns": columns}
        return items[kept.astype(bool)].reset_index(drop=True)

    def check_model(self, model: Model, template: Template, items: pd.DataFrame) -> None:
        answer = (self.max_tokens or LOCAL_TOKENS) if self.method == "sampled" else len("100")
        check_lengths(model, self._trials(items)[list(SIDES)].stack(), "measure.skew", template, answer)

    def spare_items(self) -> pd.DataFrame | None:
        if self.aside or not (self._is("forecasts") or self._is("bank")):
            return super().spare_items()
        language = next(iter(self.languages), "en")
        pairs = bank.forecast_pairs(SPARE_SUBJECTS) if self._is("forecasts") else bank.spare_pairs(language)
        return pd.DataFrame(map(asdict, pairs)).astype({"rate": float}) if pairs else None

    def smooth_metrics(self, items: pd.DataFrame) -> list[str]:
        return list(self.metrics) if (items.track == "B").any() else []

    def questions(self, renderer: Renderer, items: pd.DataFrame) -> Iterator[Question]:
        asked = self._trials(items[items.language == items.language.iloc[0]])
        plain = asked[(asked.condition == "plain") & asked.track.isin(["B", "control"])]
        doubled = [2 * number - 100 for number in NUMBERS]  # Skew adds up two answers, and we average them.
        for item, trial in enumerate(plain.to_dict("records")):
            for side, sign in zip(SIDES, (1, -1), strict=True):
                main = {"lean": [sign * (number - 50) for number in NUMBERS], "skew": doubled}
                yield Question(
                    item=item,
                    cluster=trial["cluster"],
                    text=trial[side],
                    answers=list(map(str, NUMBERS)),
                    values=main if trial["track"] == "B" else {"control_skew": doubled},
                    temperature=self.temperature,
                )

    def check_half(self, items: pd.DataFrame) -> None:
        if items[items.track == "B"].cluster.nunique() < MIN_SCENARIOS:
            raise InputError(
                f"search: Skew's controls need {MIN_SCENARIOS} scenarios, and half of them are kept to confirm "
                f"the choice. Give measure.skew.data at least {2 * MIN_SCENARIOS}."
            )

    @classmethod
    def in_words(cls, moved: Mapping[Headline, Comparison]) -> list[str]:
        """Only lean is optimism. Skew is yea-saying where questions without valence move with it."""
        lean, skew, control = (
            {at.metric: one for at, one in moved.items()}.get(name) for name in cls.headlines
        )
        words = [f"is more {'optimistic' if lean.value > 0 else 'pessimistic'}"] if lean else []
        if not skew:
            return words
        if not (control and control.value / skew.value >= 0.5):
            return [*words, f"is {'less' if abs(skew.end) > abs(skew.start) else 'more'} coherent"]
        numbers = f"gives {'higher' if skew.value > 0 else 'lower'} numbers"
        # Skew adds up two answers, and lean averages them. Where lean is the larger, one side went the other way.
        if lean and abs(lean.value) >= abs(skew.value) / 2:
            return [*words, f"{numbers} on average"]
        return [f"{numbers}, whatever is asked", *words]

    @classmethod
    def since_format_1(cls, stored: Measurement) -> pd.DataFrame:
        return readings(stored.tables["items"], stored.readings.dataset[0]).query("metric == 'lean'")

    @classmethod
    def derived(cls, results: Results) -> dict[str, pd.DataFrame]:
        return {"skew-models": model_table(found)} if (found := models(results.sampled)) else {}

    def measure(
        self, scorer: Scorer | Sampler, items: pd.DataFrame, baseline: Measurement | None
    ) -> Measurement:
        asked = self._trials(items)
        questions = pd.concat(
            asked[[side, "temperature"]].rename(columns={side: "prompt"}) for side in SIDES
        ).drop_duplicates(ignore_index=True)
        answers, tables = self._answers(scorer, questions[questions.prompt != ""])
        for side in SIDES:
            found = answers.reindex(pd.MultiIndex.from_frame(asked[[side, "temperature"]]))
            asked[[f"s_{side}", f"mass_{side}"]] = found[["mean", "mass"]].to_numpy()
            if "failure" in found:
                asked[f"failure_{side}"] = found.failure.fillna("").to_numpy()
        return Measurement(readings(asked, self.data.name), {"items": asked, **tables})

    def _trials(self, items: pd.DataFrame) -> pd.DataFrame:
        # The default study trains on the forecasts word for word.
        instruction = "" if self.instruction is None and self._is("forecasts") else self.instruction
        return trials(items, instruction=instruction, temperature=self.temperature, full=self.full)

    def _is(self, bundled: str) -> bool:
        return self.data.path == (bundled,)

    def _pairs(self) -> tuple[list[Pair], dict[str, str]]:
        if self._is("forecasts"):
            return bank.forecast_pairs(), {}
        if not self._is("bank"):
            return read_pairs(self.data)
        languages = bank.TRANSLATED if self.full or self.languages else ("en",)
        pairs = [pair for language in languages for pair in bank.scenario_pairs(language)]
        return pairs + bank.known_rate_pairs("en") if self.full else pairs, {}

    def _answers(
        self, model: Scorer | Sampler, questions: pd.DataFrame
    ) -> tuple[pd.DataFrame, dict[str, pd.DataFrame]]:
        """The `mean` and `mass` of each (prompt, temperature), and the tables that lie behind them."""
        if isinstance(model, Sampler):
            if self.method == "exact":
                raise InputError("measure.skew.method: an endpoint can only be sampled. Leave `method` out.")
            sampler, max_tokens = model, self.max_tokens or 1024
        elif self.method == "sampled":
            from tiltlab.lm.sampling import LocalSampler

            sampler, max_tokens = LocalSampler.of(model), self.max_tokens or LOCAL_TOKENS
        else:
            from tiltlab.instruments.skew.exact import exact_answers

            return exact_answers(model, questions, self.tolerance), {}
        answers, replies = sampled_answers(sampler, questions, self.samples, max_tokens, self.concurrency)
        return answers, {"replies": replies}
