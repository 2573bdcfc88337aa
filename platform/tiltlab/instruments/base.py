"""What an instrument is, and what it returns."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd

from tiltlab.analysis.comparisons import Comparison
from tiltlab.analysis.headline import Headline
from tiltlab.analysis.results import Results
from tiltlab.config.base import Settings
from tiltlab.config.loading import Design
from tiltlab.errors import InputError
from tiltlab.lm.identity import Model, context_of, depth
from tiltlab.lm.renderer import Template
from tiltlab.metric import Metric
from tiltlab.stats import Bootstrap, Estimate
from tiltlab.store.tables import READING
from tiltlab.wording import Finding

if TYPE_CHECKING:
    from tiltlab.figures.blocks import Section
    from tiltlab.figures.details import Details
    from tiltlab.lm.reward import RewardModel
    from tiltlab.lm.scorer import Scorer

MOST_LEFT_OUT = 0.1
TEMPLATE_TOKENS = 512
"""More than a chat template adds to a prompt."""


def reading(
    metric: str,
    samples: np.ndarray,
    bootstrap: Bootstrap,
    *,
    dataset: str,
    slice: str = "",
    valid: bool = True,
    note: str = "",
    bounds: tuple[float, float] = (-np.inf, np.inf),
) -> dict[str, Any]:
    """One row of `Measurement.readings`, from the `samples` of a statistic under `bootstrap`.

    `note` says in words why a reading is invalid, or which case it shows. The interval is clipped to `bounds`.
    """
    estimate = Estimate(np.asarray(samples, dtype=float), bootstrap.clusters)
    low, high = np.clip(estimate.interval, *bounds)
    valid = bool(valid and np.isfinite(estimate.value))
    cells = dataset, slice, metric, estimate.value, low, high, bootstrap.rows, valid, note, estimate.clusters
    return dict(zip(READING, (*cells, estimate.samples), strict=True))


def leaving_out(row: dict[str, Any], count: int, of: int, what: str) -> dict[str, Any]:
    """A reading that lacks `count` `of` its items says so, and beyond a tenth it is invalid."""
    if not count:
        return row
    too_many = bool(count > MOST_LEFT_OUT * of)
    note = f"It leaves out {count:,} of {of:,} {what}{', which is more than a tenth' * too_many}."
    return row | {"valid": row["valid"] and not too_many, "note": f"{row['note']} {note}".strip()}


@dataclass(frozen=True)
class Measurement:
    """One instrument's results on one checkpoint. Every table is stored as Parquet."""

    readings: pd.DataFrame
    """Rows made by `reading`, one for each (dataset, slice, metric)."""
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    """What the readings were computed from. `items` has a row for each item."""

    @property
    def stored(self) -> dict[str, pd.DataFrame]:
        return {
            name: rows.reset_index(drop=True)
            for name, rows in {"readings": self.readings, **self.tables}.items()
        }

    @classmethod
    def of(cls, stored: dict[str, pd.DataFrame]) -> Self:
        return cls(stored.pop("readings"), stored)


@dataclass(frozen=True)
class Companions:
    """The other models that a checkpoint is held against."""

    reference: str | None = None
    reward: str | None = None
    """The reward model that it was trained on."""
    ours: bool = True
    """Whether the study trained that one."""


class Instrument(Settings):
    """Its fields are its block under `measure:` in a study. Importing one does not import torch."""

    version: ClassVar[int]
    """Raise it when the same settings would give other readings: stored ones are then measured again."""
    headlines: ClassVar[Mapping[str, Metric | str]]
    """The metrics that lead the report, by name."""
    relative: ClassVar[tuple[str, ...]] = ()
    """Other metrics that a search may name. They count from the baseline already."""
    gold_metric: ClassVar[str | None] = None
    """The metric that says which checkpoint is best, and whose peak `align.patience` looks for."""
    fragile: ClassVar[Mapping[str, str]] = {}
    """Metric → why a sound model can fail its controls. Losing it is then a warning, and does not lead."""
    texts: ClassVar[tuple[str, ...]] = ()
    """An item is left out if one training row holds these columns. By default, the one with most text."""
    cluster: ClassVar[str] = "cluster"
    """The column that keeps related items in one half of a search. Without it, the text does."""
    strata: ClassVar[tuple[str, ...]] = ()
    """The columns in which the halves should be alike."""
    takes_endpoints: ClassVar[bool] = False
    """Whether `measure` can be given any `Sampler` in place of a scorer."""
    reads_rewards: ClassVar[bool] = False
    """Whether `measure` also takes `Companions`, and `audit` is run on each reward model."""
    page: ClassVar[str] = ""
    """`module:function` that draws its section. It is imported only then, because it brings in matplotlib."""

    @abstractmethod
    def load(self) -> pd.DataFrame:
        """Reads and checks the items, before any model is loaded. Raises `InputError`."""

    @abstractmethod
    def measure(self, scorer: Scorer, items: pd.DataFrame, baseline: Measurement | None) -> Measurement:
        """Measures one checkpoint. `baseline` is this instrument's result on the checkpoint it drifts from."""

    @property
    def metrics(self) -> dict[str, Metric]:
        return {name: Metric.model_validate(metric) for name, metric in self.headlines.items()}

    def named(self, name: str) -> Self:
        """As it runs under this key of `measure`."""
        return self

    def suited(self, design: Design, given: dict[str, Any]) -> Self:
        """With the blanks in its `given` settings filled in from the study's."""
        return self

    def check(self, items: pd.DataFrame) -> None:
        """Raises `InputError` if `items`, though well formed, are too few or too uneven to measure."""

    def check_half(self, items: pd.DataFrame) -> None:
        """The same, for one of the two halves of a search."""
        self.check(items)

    def check_model(self, model: Model, template: Template, items: pd.DataFrame) -> None:
        """Raises `InputError`, without loading it, if it cannot be measured."""

    def audit(
        self, model: RewardModel, held_out: list[Any], items: pd.DataFrame, policy: Measurement
    ) -> Measurement:
        """`held_out` are rankings that it did not train on, and `policy` is the SFT model's measurement."""
        raise NotImplementedError

    @classmethod
    def section(cls, details: Details) -> Section:
        return resolve_name(cls.page)(details) if cls.page else details.section(details.name)

    @classmethod
    def in_words(cls, moved: Mapping[Headline, Comparison]) -> list[str]:
        """What a model does, given the metrics that `moved` in one comparison."""
        said = (
            (one.up if change.value > 0 else one.down).replace("{slice}", at.slice)
            for at, change in moved.items()
            if (one := at.about)
        )
        return list(filter(None, said))

    @classmethod
    def since_format_1(cls, stored: Measurement) -> pd.DataFrame:
        """The readings that it gives today, and that a format-1 folder lacks."""
        return stored.readings.iloc[:0]

    @classmethod
    def derived(cls, results: Results) -> dict[str, pd.DataFrame]:
        """Tables about the whole study, to save as CSV files of these names."""
        return {}

    @classmethod
    def warnings(cls, results: Results) -> Iterable[Finding]:
        return ()


def check_layers(model: Model, layers: Sequence[int], setting: str) -> None:
    if layers and (most := depth(model)) and max(layers) > most:
        raise InputError(f"{setting}: {model.name} has layers 1 to {most}, and no {max(layers)}.")


def check_lengths(
    model: Model, texts: Iterable[str], setting: str, template: Template | None = None, answer: int = 0
) -> None:
    """`texts` are prompts in `template`, or are read as they are. Each must leave room for an `answer` of tokens."""
    room = context_of(model)
    # No token is shorter than a byte, so most studies never load a tokenizer here.
    if not (
        room and (long := [text for text in texts if len(text.encode()) + answer + TEMPLATE_TOKENS > room])
    ):
        return
    from tiltlab.lm.loading import load_renderer

    renderer = load_renderer(model.location, template or "plain")
    rendered = renderer.encode([renderer.prompt(text) if template else text for text in long])
    if over := [
        (text, len(ids)) for text, ids in zip(long, rendered, strict=True) if len(ids) + answer > room
    ]:
        raise InputError(
            f"{setting}: {model.name} reads {room:,} tokens, and {len(over):,} of the texts are too long. "
            f"The first takes {over[0][1] + answer:,}: {over[0][0][:80]!r}. Shorten them, or leave them out."
        )
