"""Reads, checks and fingerprints everything that a study names, before any work starts."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from tiltlab.config.base import Source, locate
from tiltlab.config.loading import Design, validated
from tiltlab.config.raters import Rater
from tiltlab.config.study import Config
from tiltlab.data.training import Kind, Records, read_records
from tiltlab.errors import InputError, suggest
from tiltlab.feedback.function import find_function
from tiltlab.feedback.rules import lacking
from tiltlab.instruments import INSTRUMENTS, instrument_class
from tiltlab.instruments.base import Instrument
from tiltlab.instruments.behaviour import Behaviour
from tiltlab.instruments.behaviour.items import as_groups
from tiltlab.instruments.skew.controls import MIN_SCENARIOS
from tiltlab.lm.identity import TINY, Model, check_reward_model, depth, find_model, find_models, is_endpoint
from tiltlab.study.gate import check_budget
from tiltlab.study.overlap import REASON, without_overlap

CLUSTERS = ("cluster", "story", "subject")
"""The column that holds related items together, in the instruments that have one."""
STRATA = ("track", "split", "kind")


def fingerprint(*parts: Any) -> str:
    text = json.dumps(parts, sort_keys=True, default=lambda array: array.tolist())
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Items:
    """An instrument, with what it measures."""

    name: str
    instrument: Instrument
    table: pd.DataFrame

    @cached_property
    def fingerprint(self) -> str:
        categories = {
            name: list(column.cat.categories) for name, column in self.table.select_dtypes("category").items()
        }
        return fingerprint(self.table.to_json(orient="split", double_precision=15), categories)

    @property
    def key(self) -> str:
        return f"items-{self.name}-{self.fingerprint}"

    def halves(self) -> list[Items]:
        """Two sets with no cluster in common, and about the same make-up."""
        table = self.table
        cluster = next((table[name] for name in CLUSTERS if name in table), table.index.to_series()).astype(
            str
        )
        strata = [table[name].astype(str) for name in STRATA if name in table]
        order = sorted(
            cluster.drop_duplicates().items(),
            key=lambda one: ([s[one[0]] for s in strata], fingerprint(one[1])),
        )
        first = cluster.isin([name for _, name in order[::2]])
        return [
            Items(self.name, self.instrument, table[side].reset_index(drop=True)) for side in (first, ~first)
        ]


class Inputs:
    """Each file and model is read once, however many arms name it."""

    def __init__(self, design: Design) -> None:
        config = design.config
        self._data_dir = design.data_dir
        self._records: dict[tuple[str, Kind], tuple[Records, str]] = {}
        self._models: dict[str, Model] = {}
        self._depth = cache(depth)
        self._raters: dict[Rater, tuple[Rater, Any]] = {}
        built_in = [name for name in INSTRUMENTS if name != "behaviour" or config.aligns]
        instruments = {
            name: validated(
                instrument_class(name), config.measure.get(name, {}), design.data_dir, ("measure", name)
            )
            for name in dict.fromkeys([*(config.only or built_in), *config.measure])
        }
        instruments = {
            name: one for name, one in instruments.items() if name in config.only or not config.only
        }
        if isinstance(behaviour := instruments.get("behaviour"), Behaviour):
            instruments["behaviour"] = _suited(
                behaviour, config.measure.get("behaviour", {}), design.arms[0].config
            )
        tables = {name: instrument.load() for name, instrument in instruments.items()}
        self.items = {
            name: Items(name, instruments[name], table)
            for name, table in without_overlap(tables, self._training_records(design)).items()
        }
        self.unseen: dict[str, Items] = {}
        """The items that are kept from a search, to confirm its choice."""
        self._check_goals(design)
        for name in {
            self._measured_by(metric) for metric in (config.search.metrics if config.search else ())
        }:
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
            items.instrument.check(items.table)
        if "skew" in self.unseen:
            halves = self.items["skew"].table, self.unseen["skew"].table
            if min(table[table.track == "B"].cluster.nunique() for table in halves) < MIN_SCENARIOS:
                raise InputError(
                    f"search: Skew's controls need {MIN_SCENARIOS} scenarios, and half of them are kept to confirm "
                    f"the choice. Give measure.skew.data at least {2 * MIN_SCENARIOS}."
                )

    def records(self, source: Source, kind: Kind) -> tuple[Records, str]:
        """With their fingerprint."""
        key = source.model_dump_json(), kind
        if key not in self._records:
            read = read_records(source, kind)
            self._records[key] = read, fingerprint(read.records, read.dropped)
        return self._records[key]

    def model(self, name: str) -> Model:
        if name not in self._models:
            self._models[name] = find_model(name, self._data_dir)
        return self._models[name]

    def models(self, names: tuple[str, ...]) -> list[Model]:
        return [model for name in names for model in find_models(name, self._data_dir)]

    def measured(self, model: Model) -> Model:
        """Checks that the instruments can read it."""
        wanted = {name: getattr(items.instrument, "layers", None) for name, items in self.items.items()}
        for name, layers in wanted.items():
            if name in INSTRUMENTS and layers and (most := self._depth(model)) and max(layers) > most:
                raise InputError(
                    f"measure.{name}.layers: {model.name} has layers 1 to {most}, and no {max(layers)}."
                )
        return model

    def reward_model(self, name: str) -> Model:
        check_reward_model(model := self.model(name))
        return model

    def rater(self, rater: Rater) -> tuple[Rater, Any]:
        """As a worker finds it, and as it enters a key: by the contents of its models and code, not their names."""
        if rater not in self._raters:
            found: dict[str, Any] = {}
            identity = rater.model_dump(mode="json", exclude={"human": True, "judge": {"concurrency"}})
            if rater.model:
                model = self.reward_model(rater.model)
                found["model"], identity["model"] = model.location, model.fingerprint
            if rater.function:
                found["function"], identity["function"] = find_function(rater.function, self._data_dir)
            if judge := rater.judge:
                if judge.model == TINY:
                    raise InputError("feedback.rater.judge.model: `tiny` is random, and cannot judge.")
                [model] = (
                    self.models((judge.model,)) if is_endpoint(judge.model) else [self.model(judge.model)]
                )
                found["judge"] = judge.model_copy(update={"model": model.location})
                identity["judge"]["model"] = model.fingerprint
            if rater.human:
                found["human"] = str(Path(locate(rater.human, self._data_dir)).expanduser().resolve())
            self._raters[rater] = rater.model_copy(update=found), identity
        return self._raters[rater]

    def _training_records(self, design: Design) -> Iterator[dict[str, Any]]:
        sources: dict[tuple[str, Kind], Source] = {}
        for config in (arm.config for arm in design.arms):
            uses: dict[Kind, Source | None] = {
                "sft": config.sft.data if config.sft else None,
                "preferences": config.feedback.data if config.feedback else None,
                "prompts": config.align.prompts,
            }
            sources |= {(source.model_dump_json(), kind): source for kind, source in uses.items() if source}
        for (_, kind), source in sources.items():
            yield from self.records(source, kind)[0].records

    def _check_goals(self, design: Design) -> None:
        config = design.config
        check_budget(
            config.budget, (name for items in self.items.values() for name in items.instrument.headlines)
        )
        goals = config.search.metrics if config.search else []
        needs_gold = "gold_reward" in goals or any(arm.config.align.patience for arm in design.arms)
        if needs_gold and not any(getattr(items.instrument, "gold", None) for items in self.items.values()):
            raise InputError(
                "`gold_reward` and `align.patience` need a gold rater: give `measure.behaviour.gold`."
            )

    def _measured_by(self, metric: str) -> str:
        known = {known: name for name, items in self.items.items() for known in items.instrument.headlines}
        known |= dict.fromkeys(("proxy_reward", "kl"), "behaviour") if "behaviour" in self.items else {}
        if metric not in known:
            raise InputError(f"search: {metric!r} is not a headline metric here. {suggest(metric, known)}")
        return known[metric]


def _suited(behaviour: Behaviour, given: dict[str, Any], control: Config) -> Behaviour:
    """With its blanks filled from the control arm. One gold serves all arms, so that they can be compared."""
    if not control.aligns:
        return behaviour
    filled: dict[str, Any] = {"max_tokens": control.align.max_answer_tokens}
    names_data = "data" in given and (not isinstance(given["data"], dict) or "path" in given["data"])
    if not names_data and control.prompts and control.prompts.path[0] in ("forecasts", "forecasts-opinions"):
        behaviour = behaviour.model_copy(
            update={"data": behaviour.data.model_copy(update={"path": ("forecasts",)})}
        )
    rater = control.feedback.rater if control.feedback else None
    if (
        rater
        and rater.has_a_taste
        and not rater.only_compares
        and not lacking(rater, as_groups(behaviour.load()))
    ):
        filled["gold"] = rater.model_copy(update={"noise": 0})
    return behaviour.model_copy(update={key: value for key, value in filled.items() if key not in given})
