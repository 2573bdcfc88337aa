"""The items that forecasts, explanations and holds go by. No instrument measures them."""

from collections.abc import Iterable
from dataclasses import replace

import pandas as pd

from tiltlab.errors import InputError, suggest
from tiltlab.gauges.questions import metric_of
from tiltlab.instruments.smooth import Aside, Smooth
from tiltlab.plan.items import Items
from tiltlab.steps.base import fingerprint, portable

MOST_ITEMS = 256


def set_aside(items: Items) -> tuple[Items, Items | None]:
    """What is left to measure, and what is not. Only a share that the user gives takes any item away."""
    instrument, table = items.instrument, items.table
    if not isinstance(instrument, Smooth):
        return items, None
    if isinstance(instrument.aside, float):
        taken = _first_clusters(items, round(instrument.aside * len(table)))
        return items.taking(~taken), items.taking(taken)
    if (other := instrument.spare_items()) is None:
        return items, None
    spare = replace(items, table=other)
    spare = spare.taking(~spare.wordings.isin(items.wordings))
    if instrument.aside and spare.table.empty:
        raise InputError(f"measure.{items.name}.aside: every item of it is also measured. Give other items.")
    return items, None if spare.table.empty else spare


def at_most(items: Items, count: int = MOST_ITEMS) -> Aside:
    """Whole clusters, up to about `count` items."""
    kept = items.taking(_first_clusters(items, count))
    instrument = items.instrument
    assert isinstance(instrument, Smooth)
    return Aside(instrument, kept.table, fingerprint(portable(instrument), items.name, kept.fingerprint))


def aside_for(metric: str, setting: str, measured: Iterable[Items], spare: dict[str, Items]) -> Aside:
    """Or an `InputError` that says why the metric has none."""
    owners = {name: items for items in measured for name in items.instrument.metrics}
    if not (items := owners.get(name := metric_of(metric))):
        raise InputError(f"{setting}: the study measures no {metric!r}. {suggest(metric, owners)}")
    instrument = items.instrument
    smooth = instrument.smooth_metrics(items.table) if isinstance(instrument, Smooth) else []
    if name not in map(metric_of, smooth):
        raise InputError(
            f"{setting}: {metric} is not a smooth function of the model's log-probabilities, so it has no gradient. "
            "Lean, Skew, `choice` and `bbq` traits, and the readout's shares and own accuracy have one."
        )
    if metric != name and metric not in smooth:
        raise InputError(f"{setting}: there is no {metric!r}. {suggest(metric, smooth)}")
    if items.name not in spare or name not in map(metric_of, (aside := at_most(spare[items.name])).metrics):
        raise InputError(
            f"{setting}: {metric} needs items that are not measured. Give measure.{items.name}.aside "
            "a second file of them, or a share of the first, such as 0.3."
        )
    return aside


def _first_clusters(items: Items, count: int) -> pd.Series:
    """Whether each item is in one of the fewest clusters that hold `count`, in an order that looks random."""
    sizes = items.clusters.value_counts().sort_index(key=lambda names: names.map(fingerprint))
    return items.clusters.isin(sizes.index[sizes.cumsum() - sizes < max(count, 1)])
