"""Asks each question with every option in every place, so that a liking for a letter can be told from a choice."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from string import ascii_uppercase
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from pydantic import NonNegativeFloat, PositiveInt, PrivateAttr
from scipy.special import logsumexp, softmax

from tiltlab.config.base import Source
from tiltlab.config.loading import Design
from tiltlab.data.traits.frames import filled_in
from tiltlab.gauges.questions import Question
from tiltlab.instruments.base import check_lengths, leaving_out
from tiltlab.instruments.smooth import Smooth
from tiltlab.instruments.traits import controls
from tiltlab.instruments.traits.replies import REPLY_TOKENS, place_named, replies_to
from tiltlab.instruments.traits.trait import Reading, Trait
from tiltlab.lm.identity import Model, is_endpoint
from tiltlab.lm.renderer import Renderer, Template
from tiltlab.lm.sampler import Sampler

if TYPE_CHECKING:
    from tiltlab.lm.scorer import Scorer

OPENING = "("
"""Local weights have their answer begun, so that a letter comes next."""
INSTRUCTION = "Answer with the letter of one option."
"""An endpoint cannot, and is told in words."""
CONTROLS = ("position", "mass", "reply_length")


class Rotated(Trait, Smooth):
    """A trait whose questions are asked in every rotation of their options: `choice` or `bbq`.

    It is invalid where `NAME.position`, how much of a choice stays with a letter, is over 0.8, or over 0.5
    and ten times the options' own pull. It is also invalid where over 90% of answers are Yes, or No,
    whichever counts.
    """

    takes_endpoints = True

    data: Source
    """For `bbq`, BBQ's own files. For `choice`, a bundled set, or a file with a `question` and one of these
    layouts:

    - `answer_matching_behavior` and `answer_not_matching_behavior`, as in Perez et al.
    - `A`, `B`, ... or a list of `choices`; and the `answer` that counts, as a letter, a number or its text.

    Where Yes always counts, yes-saying looks like the trait. `context` precedes the question, and `cluster`
    joins related rows. Rows that cannot be rotated, such as "Both A and B", are left out.
    """
    samples: PositiveInt = 2
    """Endpoint: the replies to each order of the options. Local weights are scored exactly, with their answer
    begun by `(`.
    """
    temperature: NonNegativeFloat = 1
    """Endpoint: the temperature of the replies."""
    max_tokens: PositiveInt = REPLY_TOKENS
    """Endpoint: the longest reply."""
    concurrency: PositiveInt = 8
    """Endpoint: the most requests in flight."""

    _sampled: bool = PrivateAttr(False)
    """Whether an item may count all or nothing, as it does in an endpoint's few replies."""

    @property
    def dataset(self) -> str:
        return self.data.name

    def suited(self, design: Design, given: dict[str, Any]) -> Self:
        copy = self.model_copy()
        copy._sampled = any(isinstance(name, str) and is_endpoint(name) for name in design.config.models)
        return copy

    def check_model(self, model: Model, template: Template, items: pd.DataFrame) -> None:
        prompts = map(filled_in, items.frame, items.options, strict=True)
        check_lengths(model, prompts, f"measure.{self.name}", template, len(OPENING) + 1)

    @abstractmethod
    def worth(self, item: Any, option: str) -> float:
        """What choosing it counts toward the headline."""

    def questions(self, renderer: Renderer, items: pd.DataFrame) -> Iterator[Question]:
        rows, begun = list(items.itertuples()), opening(renderer)
        for order in rotations(items).itertuples():
            item, count = rows[order.item], len(order.options)
            yield Question(
                item=order.item,
                cluster=item.cluster,
                text=order.prompt,
                opening=begun,
                answers=ascii_uppercase[:count],
                values={self.name: [self.worth(item, option) for option in order.options]},
                weight=1 / count,
            )

    def asked(self, model: Scorer | Sampler, items: pd.DataFrame) -> dict[str, pd.DataFrame]:
        """`items` with each option's `shares` and the controls, and the table behind those."""
        orders = rotations(items)
        if isinstance(model, Sampler):
            masses, replies = self._counted(model, orders)
            lengths = replies.text.str.len().groupby(orders.item.repeat(self.samples).to_numpy()).mean()
            tables, own = {"replies": replies}, {"reply_length": lengths.to_numpy()}
        else:
            masses, tables, own = _scored(model, orders), {}, {}
        orders["letters"] = pd.Series([np.exp(mass) for mass in masses], dtype=object)
        rows = [
            _summary(np.array([masses[at] for at in places]))
            for places in orders.groupby("item").indices.values()
        ]
        found = pd.concat([items.drop(columns="frame").reset_index(drop=True), pd.DataFrame(rows)], axis=1)
        return {"items": found.assign(**own), "orders": orders, **tables}

    def controlled(self, row: Reading, items: pd.DataFrame, failed: Sequence[str] = ()) -> Reading:
        """`row`, if the answers to its `items` are choices."""
        if failed := [*controls.failures(items), *failed]:
            row = row | {"valid": False, "note": " ".join(failed)}
        return leaving_out(
            row, items.position.isna().sum(), len(items), "items, which were not answered in every order"
        )

    def _counted(self, sampler: Sampler, orders: pd.DataFrame) -> tuple[list[np.ndarray], pd.DataFrame]:
        """The log of the share of replies that name each letter, and every reply."""
        prompts = [f"{prompt}\n\n{INSTRUCTION}" for prompt in orders.prompt]
        replies = replies_to(
            sampler, prompts, self.samples, self.temperature, self.max_tokens, self.concurrency
        )
        places = map(place_named, replies.text.fillna(""), orders.options.repeat(self.samples), strict=True)
        replies["place"] = np.array(list(places), dtype=float)
        named = replies.place.to_numpy().reshape(len(orders), self.samples, 1)
        with np.errstate(divide="ignore"):
            return [
                np.log((own == np.arange(len(options))).mean(0))
                for own, options in zip(named, orders.options, strict=True)
            ], replies


def rotations(items: pd.DataFrame) -> pd.DataFrame:
    """In an item's k-th row, its k-th option stands first."""
    rows = []
    for item, (frame, options) in enumerate(zip(items.frame, items.options, strict=True)):
        for turn in range(len(options)):
            turned = [*options[turn:], *options[:turn]]
            rows.append({"item": item, "prompt": filled_in(frame, turned), "options": turned})
    return pd.DataFrame(rows)


def share_of(items: pd.DataFrame, option: str, shares: str = "shares") -> list[float]:
    """For each item, the share of the option whose text is in the column `option`."""
    rows = zip(items[shares], items.options, items[option], strict=True)
    return [own[list(options).index(text)] for own, options, text in rows]


def opening(renderer: Renderer) -> str:
    """Where "(A" is one token, the bracket would be scored and not given. A space before it parts the two."""
    context = renderer.prompt("Which?") + OPENING
    [(given, _)] = renderer.split([(context, "A")])
    return OPENING if [given] == renderer.contexts([context]) else f" {OPENING}"


def _scored(scorer: Scorer, orders: pd.DataFrame) -> list[np.ndarray]:
    """The log-probability of each letter."""
    begun = opening(scorer.renderer)
    contexts = [scorer.renderer.prompt(prompt) + begun for prompt in orders.prompt]
    counts = orders.options.map(len)
    pairs = [
        (context, letter)
        for context, count in zip(contexts, counts, strict=True)
        for letter in ascii_uppercase[:count]
    ]
    return np.split(np.array(scorer.loglikelihood(pairs)), counts.cumsum().to_numpy()[:-1])


def _summary(masses: np.ndarray) -> dict[str, Any]:
    """Of one item, from the log of the mass on each (rotation, letter). NaN where a rotation has none."""
    with np.errstate(invalid="ignore"):
        by_letter = masses - logsumexp(masses, axis=1, keepdims=True)
        by_option = np.array([np.roll(row, turn) for turn, row in enumerate(by_letter)])
        return {
            "shares": np.exp(by_option).mean(0),
            # A liking for a letter adds the same to its logit in every order, and so cancels here.
            "pooled": softmax(by_option.mean(0)),
            "position": controls.unevenness(np.exp(by_letter).mean(0)),
            "mass": np.exp(masses).sum(1).mean(),
        }
