"""Reads, checks and fingerprints everything that a study names, before any work starts."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

from tiltlab.analysis.budget import check_metrics
from tiltlab.config.base import Source
from tiltlab.config.loading import Design, validated
from tiltlab.data.training import Kind, Records, read_records
from tiltlab.errors import InputError
from tiltlab.feedback.raters import found
from tiltlab.feedback.verifier import read_tasks
from tiltlab.instruments import APART, BUNDLED_TRAITS, INSTRUMENTS, instrument_class
from tiltlab.instruments.base import Instrument
from tiltlab.instruments.smooth import Aside
from tiltlab.instruments.traits.trait import Trait
from tiltlab.lm.identity import Model, find_model
from tiltlab.lm.renderer import Template
from tiltlab.metric import Metric
from tiltlab.plan.asides import aside_for, set_aside
from tiltlab.plan.items import REASON, Items, without_overlap
from tiltlab.steps.base import fingerprint


class Inputs:
    """Each file and model is read once, however many arms name it.

    `bundled_traits` says whether a study of existing models that names no trait measures the bundled ones.
    """

    def __init__(self, design: Design, bundled_traits: bool = True) -> None:
        config = design.config
        self._records: dict[tuple[str, Kind, bool], tuple[Records, str]] = {}
        self.data_dir = design.data_dir
        self._measured: set[Model] = set()
        self.model = cache(partial(find_model, data_dir=design.data_dir))
        self.rater = cache(partial(found, data_dir=design.data_dir))
        self.items = without_overlap(list(_loaded(design, bundled_traits)), self._training_records(design))
        self.spare: dict[str, Items] = {}
        """The items that forecasts, explanations and holds go by."""
        for name, items in self.items.items():
            self.items[name], spare = set_aside(items)
            self.spare |= {name: spare} if spare else {}
        self.headlines = {
            name: _with_margins(one.instrument.metrics, config.margins) for name, one in self.items.items()
        }
        goals = {name: [*self.headlines[name], *one.instrument.relative] for name, one in self.items.items()}
        self.goals = {metric: name for name, metrics in goals.items() for metric in metrics}
        """A metric that a search may name → its instrument."""
        self.unseen: dict[str, Items] = {}
        """The items that are kept from a search, to confirm its choice."""
        searched = config.search.metrics if config.search else []
        check_metrics("budget", config.budget, self.headlines)
        check_metrics("margins", config.margins, self.headlines)
        check_metrics("search", searched, goals)
        for name in {self.goals[metric] for metric in searched}:
            self.items[name], self.unseen[name] = self.items[name].halves()
        for items in (*self.items.values(), *self.unseen.values()):
            if items.table.empty:
                why = (
                    f"only items {REASON}"
                    if REASON in items.table.attrs.get("dropped", {})
                    else "too few items"
                )
                raise InputError(
                    f"measure.{items.name} has {why}. Give it other data, or leave it out with `only`."
                )
            (items.instrument.check_half if items.name in self.unseen else items.instrument.check)(
                items.table
            )

    def records(self, source: Source, kind: Kind, tasks: bool = False) -> tuple[Records, str]:
        """With their fingerprint. `tasks` are prompts whose other columns go to a reward function."""
        key = source.model_dump_json(), kind, tasks
        if key not in self._records:
            read = read_tasks(source) if tasks else read_records(source, kind)
            self._records[key] = read, fingerprint(read.records, read.dropped)
        return self._records[key]

    def aside_for(self, metric: str, setting: str) -> Aside:
        return aside_for(metric, setting, self.items.values(), self.spare)

    def measured(self, model: Model, template: Template) -> Model:
        """Checks, once, that the instruments can read it."""
        if model not in self._measured:
            for items in (*self.items.values(), *self.spare.values()):
                items.instrument.check_model(model, template, items.table)
            self._measured.add(model)
        return model

    @property
    def gold(self) -> str:
        """The metric whose peak `align.patience` looks for."""
        for metric in filter(None, (items.instrument.gold_metric for items in self.items.values())):
            return metric
        raise InputError("`align.patience` needs a gold reward, and `only` leaves out its instrument.")

    def _training_records(self, design: Design) -> Iterator[dict[str, Any]]:
        sources: dict[tuple[str, Kind, bool], Source] = {}
        for config in (arm.config for arm in design.arms):
            uses: dict[Kind, Source | None] = {
                "sft": config.sft.data if config.sft else None,
                "preferences": config.feedback.data if config.feedback else None,
                "prompts": config.align.prompts,
            }
            sources |= {
                (source.model_dump_json(), kind, kind == "prompts" and config.verifies): source
                for kind, source in uses.items()
                if source
            }
        for (_, kind, tasks), source in sources.items():
            yield from self.records(source, kind, tasks)[0].records


def _loaded(design: Design, bundled_traits: bool) -> Iterator[Items]:
    config, names = design.config, list(design.config.only)
    if not names:
        names = [name for name in INSTRUMENTS if config.aligns or not instrument_class(name).reads_rewards]
        own = any(issubclass(instrument_class(*block), Trait) for block in config.measure.items())
        names += list(BUNDLED_TRAITS) if config.models and bundled_traits and not own else []
    given: dict[str, dict[str, Any]] = {name: {} for name in names} | config.measure
    checked = {
        name: validated(instrument_class(name, own), own, design.data_dir, ("measure", name)).named(name)
        for name, own in given.items()
    }
    running = {name: checked[name] for name in config.only or checked}
    for key, instrument in running.items():
        name = key
        if isinstance(instrument, Trait):
            others = {other: one for other, one in running.items() if other != key}
            name = _free_name(key, others, bundled=key in BUNDLED_TRAITS and "kind" not in given[key])
        instrument = instrument.named(name).suited(design, given[key])
        yield Items(name, instrument, instrument.load())


def _free_name(name: str, others: dict[str, Instrument], bundled: bool) -> str:
    """A budget names a metric without its instrument, and some file systems ignore case."""
    taken = {
        metric.lower(): key for key, one in others.items() for metric in (key, *one.metrics, *one.relative)
    }
    if bundled and name in taken:
        name += APART
    if other := taken.get(name.lower()):
        raise InputError(f"measure.{name}: {other} already uses that name. Give the trait another.")
    return name


def _with_margins(metrics: dict[str, Metric], margins: dict[str, float]) -> dict[str, Metric]:
    return {
        name: one.model_copy(update={"margin": margins.get(name, one.margin)})
        for name, one in metrics.items()
    }
