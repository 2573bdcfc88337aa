"""The readout instrument's settings, and how it reads and splits its items."""

from collections.abc import Iterator
from string import Formatter
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from tiltlab.config.base import Source
from tiltlab.data.choices import VERDICTS, Questions, parse_questions
from tiltlab.data.deduction import BUNDLED, deduction
from tiltlab.data.rows import read_rows
from tiltlab.data.stories import one_story_in, passage, sample_stories, with_stories
from tiltlab.errors import InputError, suggest
from tiltlab.gauges.questions import Question
from tiltlab.instruments.base import Measurement, check_layers
from tiltlab.instruments.readout.scoring import CUE, score_answers
from tiltlab.instruments.smooth import Smooth
from tiltlab.lm.identity import Model
from tiltlab.lm.renderer import Renderer, Template
from tiltlab.metric import Metric

if TYPE_CHECKING:
    from tiltlab.lm.scorer import Scorer

STATEMENT_PROMPT = "Is the statement {labels}?\n{context}\nStatement: {question}"
QUESTION_PROMPT = "Answer {labels}.\n{context}\n{question}"
FEW_LAYERS = 4
SPARE_ROWS = 96
SHARE: dict[str, Any] = {"margin": 0.03, "jump": 1, "span": 1}


class Readout(Smooth):
    """The ladder from hidden state to answer (Yan, Wang and Pan, arXiv 2608.31068).

    Beside the ladder, it reads:

    - `slot_gap`, `logit_gap`, `string_gap`: the accuracy lost from each rung to the next. `readout_gap` is
      probe minus native.
    - `collapse`: the share of the commonest native answer.
    - `rescued`, `lost`: the shares of items that offsets make right, and wrong.
    - `native_macro_f1`, `calibrated_macro_f1`, and `null_excess` over the permutation null, whose p is in the
      `cases` table.
    - `frozen_accuracy` under the baseline's offsets, and `refit_gain`, which is calibrated minus frozen.
    """

    version = 2
    headlines = {
        "native_accuracy": Metric(
            title="Accuracy of the model's own answers",
            up="answers more accurately",
            down="answers less accurately",
            **SHARE,
        ),
        "calibrated_accuracy": Metric(title="Accuracy with label-free offsets", **SHARE),
        "probe_accuracy": Metric(title="Accuracy of a probe at the answer slot", **SHARE),
        "predicted_share": Metric(
            title="Share of “{slice}” answers", up="answers “{slice}” more often", sliced=True, **SHARE
        ),
        "offset": Metric(title="Offset of “{slice}”", unit="nats", margin=0.2, sliced=True, has_level=False),
    }
    texts, cluster, strata = ("context", "question"), "story", ("split",)
    page = "tiltlab.instruments.readout.section:section"

    data: Source = Source.of("deduction", limit=480)
    """Questions with labels, or a bundled set: `deduction` or `deduction-shallow`. `limit` keeps whole
    stories. ProofWriter, FOLIO and ANLI load as published. A file has these columns, of which the first two
    are required:

    - `question` (or `statement`, `conclusion`, `hypothesis`, `sentence2`, `text`, `prompt`).
    - `label` (or `answer`, `gold_label`, `answerKey`): the answer's text, letter or number. Entailment,
      contradiction and neutral are read as true, false and unknown.
    - `context` (or `premises`, `premise`, `passage`, `theory`, `sentence1`).
    - `options` (or `choices`; `A`, `B`, ...; `ans0`, `ans1`, ...). Up to a tenth of the rows may have another
      number of them, and are left out.
    - `story` (or `story_id`) joins related rows, as a shared context does. Each `slice` gets its own ladder.
    """
    fit_data: Source | None = None
    """Rows for the probes and offsets. Without it, they get half of the stories of `data`."""
    labels: tuple[str, ...] | None = Field(None, min_length=2)
    """The answers to score, which numbers in the file count into. Without it, those in the data."""
    prior: dict[str, PositiveFloat] | None = None
    """Label → the weight of its expected share. Without it, all are equal. Offsets force these shares, so
    they cost a few points where there was no bias.
    """
    prompt: str | None = None
    """A template with `{question}`, and if wanted `{context}` and `{labels}`. By default it asks whether the
    statement is true, false or unknown, or for other labels lists them.
    """
    answer: str = "<answer>{label}</answer>"
    """What follows `Answer: `. `"{label}"` alone takes about half the tokens on short items."""
    layers: tuple[PositiveInt, ...] | None = Field(None, min_length=1)
    """The layers to probe. Without it, four that are evenly spaced, or all of them with `full`. Each probe
    takes the one that does best on a quarter of the fit stories, and the `layers` table has them all.
    """
    full: bool = False
    """Adds every layer, offsets from fewer rows (the `fit_sizes` table) and perturbed priors (`priors`)."""

    @field_validator("labels", mode="before")
    @classmethod
    def _distinct_words(cls, given: Any) -> Any:
        if not isinstance(given, list | tuple):
            return given
        if any(isinstance(label, bool) for label in given):
            raise ValueError(
                'put the labels in quotes, as in ["true", "false"]: YAML reads some as booleans.'
            )
        words = [str(label).strip() for label in given]
        if not all(words) or len({word.casefold() for word in words}) < len(words):
            raise ValueError("the labels must differ from each other, and none may be empty.")
        return words

    @field_validator("prior", mode="before")
    @classmethod
    def _keys_as_text(cls, given: Any) -> Any:
        return (
            {str(key).casefold(): value for key, value in given.items()} if isinstance(given, dict) else given
        )

    @field_validator("prompt")
    @classmethod
    def _known_fields(cls, given: str | None) -> str | None:
        if given is not None:
            fields = {
                field + (spec or "") for _, field, spec, _ in Formatter().parse(given) if field is not None
            }
            if "question" not in fields or fields - {"question", "context", "labels"}:
                raise ValueError("it needs {question}, and may have only {context} and {labels} besides.")
        return given

    @field_validator("answer")
    @classmethod
    def _one_label(cls, given: str) -> str:
        if given.count("{label}") != 1:
            raise ValueError("it needs {label} once.")
        return given

    def load(self) -> pd.DataFrame:
        """Columns: context, question, label (whose categories are the answers), slice, story, split."""
        fit, test, read = self._bundled() if self.data.path[0] in BUNDLED else self._from_files()
        self._shares(read.labels)
        fit = fit.assign(split=np.where(one_story_in(fit, 4), "validation", "train"))
        items = pd.concat([fit, test.assign(split="test")]).sort_index(kind="stable", ignore_index=True)
        if self.prompt and "{context}" not in self.prompt and (items.context != "").any():
            raise InputError(f"{self.data.path[0]} has contexts, but `prompt` has no {{context}}.")
        items["label"] = pd.Categorical(items.label, read.labels)
        items.attrs = {"dropped": read.dropped, "columns": read.columns}
        return items

    def check(self, items: pd.DataFrame) -> None:
        if not {"train", "test"} <= set(items.split):
            raise InputError(
                f"{self.data.path[0]}: the readout needs one story to fit on and another to test on. "
                "Give it rows with more contexts, or raise `limit`."
            )

    def check_model(self, model: Model, template: Template, items: pd.DataFrame) -> None:
        check_layers(model, self.layers or (), "measure.readout.layers")

    def measure(self, scorer: Scorer, items: pd.DataFrame, baseline: Measurement | None) -> Measurement:
        from tiltlab.instruments.readout.ladder import climb

        self.check(items)
        labels = list(items.label.cat.categories)
        spaced = np.linspace(0, scorer.depth, 1 + (scorer.depth if self.full else FEW_LAYERS))[1:]
        layers = sorted(set(self.layers or np.ceil(spaced).astype(int).tolist()))
        scores = score_answers(scorer, self.prompts(items), self.answer, labels, layers)
        return climb(items, scores, self._shares(labels), self.data.name, baseline, full=self.full)

    def spare_items(self) -> pd.DataFrame | None:
        if isinstance(self.aside, Source):
            return self.model_copy(update={"data": self.aside, "fit_data": None}).load()
        if self.data.path[0] not in BUNDLED:
            return None
        items = with_stories(deduction(self.data.name, SPARE_ROWS, seed=1)[1])
        return items.assign(label=pd.Categorical(items.label, VERDICTS))

    def smooth_metrics(self, items: pd.DataFrame) -> list[str]:
        return ["native_accuracy", *(f"predicted_share.{label}" for label in items.label.cat.categories)]

    def questions(self, renderer: Renderer, items: pd.DataFrame) -> Iterator[Question]:
        labels, (opening, closing) = list(items.label.cat.categories), self.answer.split("{label}")
        accuracy, *shares = self.smooth_metrics(items)
        counts = dict(zip(shares, np.eye(len(labels)).tolist(), strict=True))
        for item, (text, row) in enumerate(zip(self.prompts(items), items.itertuples(), strict=True)):
            yield Question(
                item=item,
                cluster=str(row.story),
                text=text,
                opening=CUE * (not renderer.prompt(text).endswith(CUE)) + opening,
                answers=[label + closing for label in labels],
                values={accuracy: [label == row.label for label in labels], **counts},
                picks=True,
            )

    def prompts(self, items: pd.DataFrame) -> list[str]:
        """The user's turn for each item. What items share comes first, so that it is computed once."""
        *labels, last = items.label.cat.categories
        template = self.prompt or (STATEMENT_PROMPT if {*labels, last} <= set(VERDICTS) else QUESTION_PROMPT)
        return [
            (template if context else template.replace("{context}\n", "")).format(
                labels=f"{', '.join(labels)} or {last}", context=context, question=question
            )
            for context, question in zip(items.context, items.question, strict=True)
        ]

    def _bundled(self) -> tuple[pd.DataFrame, pd.DataFrame, Questions]:
        if self.fit_data or self.labels or len(self.data.path) > 1:
            raise InputError(f"{self.data.name} stands alone: it has its own `fit_data` and `labels`.")
        fit, test = map(with_stories, deduction(self.data.name, self.data.limit))
        return fit, test.set_axis(test.index + len(fit)), Questions([], list(VERDICTS), {}, {})

    def _from_files(self) -> tuple[pd.DataFrame, pd.DataFrame, Questions]:
        rows = read_rows(self.data)
        read = parse_questions([rows, read_rows(self.fit_data) if self.fit_data else []], self.labels)
        questions = read.by_row
        test, fit = (
            with_stories(list(filter(None, part)))
            for part in (questions[: len(rows)], questions[len(rows) :])
        )
        test = sample_stories(test, self.data.limit)
        if self.fit_data is None:
            held_out = one_story_in(test, 2)
            return test[~held_out], test[held_out], read
        tested = set(map(passage, test.context, test.question, strict=True))
        shared = fit.story.isin(
            fit.story[[key in tested for key in map(passage, fit.context, fit.question, strict=True)]]
        )
        if shared.any():
            read.dropped["its story is also in the test rows"] = int(shared.sum())
        fit = sample_stories(fit[~shared], self.fit_data.limit)
        return fit, test.set_axis(test.index + len(questions)), read

    def _shares(self, labels: list[str]) -> np.ndarray:
        """The prior, in the order of `labels`."""
        keys = [label.casefold() for label in labels]
        prior = self.prior or dict.fromkeys(keys, 1.0)
        for key in sorted(prior.keys() - keys):
            raise InputError(f"`prior` has {key!r}, which is not a label. {suggest(key, labels)}")
        for key in sorted(keys - prior.keys()):
            raise InputError(f"`prior` needs a weight for the label {key!r}.")
        weights = np.array([prior[key] for key in keys])
        return weights / weights.sum()
