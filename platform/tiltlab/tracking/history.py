"""One run of a study as W&B history rows.

W&B drops a row whose step is lower than an earlier one, and measurements finish in any order. So its step
only counts rows, and each row carries the axis that it is plotted against.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd
from pydantic import BaseModel

from tiltlab.figures.layout import Layout
from tiltlab.store.manifest import Checkpoint, Run, Stage
from tiltlab.store.tables import RUN
from tiltlab.study.results import Study
from tiltlab.tracking.contents import digest

CHECKPOINT_AXIS = "checkpoint/index"
KL_AXIS = "checkpoint/sqrt_kl"
ROUND_AXIS = "checkpoint/reward_round"
BOUNDS = ("_low", "_high")


class Row(BaseModel):
    slot: str
    """A run has one row for each slot."""
    axis: str
    values: dict[str, Any]


def key(*parts: str) -> str:
    """A metric's name. W&B gives a meaning to dots, stars and slashes, so users' names lose them."""
    plain = [re.sub(r"[^\w-]", "_", part) for part in parts]
    return "/".join(
        safe if safe == part else f"{safe}_{digest(part)[:4]}"
        for safe, part in zip(plain, parts, strict=True)
    )


def training_key(stage: Stage, metric: str) -> str:
    section = stage.name if stage.round <= 1 else f"{stage.name}-round-{stage.round}"
    return key("train", section, *metric.split("/"))


def of_run(table: pd.DataFrame, run: Run) -> pd.DataFrame:
    return table[(table.arm == run.arm) & (table.seed == run.seed)]


def sources(run: Run) -> dict[str, str]:
    """What each curve is computed from. If one of these changes, rows that W&B already holds are wrong."""
    found = {f"stage {index}": stage.key for index, stage in enumerate(run.stages)}
    for index, at in enumerate(run.checkpoints):
        for instrument, measured in at.measurements.items():
            found[f"{instrument} {index}"] = f"{at.name} {measured}"
            # A simultaneous band depends on every checkpoint of its curve.
            found[f"{instrument} drift"] = digest((found.get(f"{instrument} drift"), measured, at.baseline))
    return found | {f"{name} {at.name}": key for at in run.rewards for name, key in at.measurements.items()}


def rows(study: Study, run: Run) -> list[Row]:
    """The rows that can no longer change."""
    readings, drift = (_logged(of_run(table, run), study) for table in (study.readings, study.drift))
    found = [*_training(study, run), *_checkpoints(readings, run, {}), *_reward_models(readings, run)]
    if of_run(study.measurements, run).done.all():
        kl = of_run(Layout(study).kl, run)
        roots = dict(zip(kl.step, kl.kl.clip(lower=0) ** 0.5, strict=True))
        found += _checkpoints(drift, run, roots, "drift")
    return found


def summary(logged: list[Row]) -> dict[str, Any]:
    """Each value at the far end of its axis. W&B's own summary holds the one that arrived last."""
    last: dict[str, Any] = {}
    for row in sorted(logged, key=lambda row: row.values[row.axis]):
        last |= row.values
        # A reading that has turned invalid must not keep its earlier value, nor the other way round.
        for name in row.values:
            twin = name.removeprefix("invalid/") if name.startswith("invalid/") else f"invalid/{name}"
            if twin in last:
                last[twin] = None
    return last


def _logged(table: pd.DataFrame, study: Study) -> pd.DataFrame:
    """Without the slices, but for those that are headlines."""
    return table[
        (table.slice == "") | table.metric.isin([one.metric for one in study.headlines if one.slice])
    ]


def _training(study: Study, run: Run) -> Iterator[Row]:
    logged = of_run(study.training, run)
    for index, stage in enumerate(run.stages):
        steps = logged[(logged.stage == stage.name) & (logged["round"] == stage.round)].sort_values("step")
        if not study.store.done(stage.key):
            steps = steps.iloc[:-1]  # The trainer may yet add to its newest step.
        names = {name: training_key(stage, name) for name in steps.columns.drop([*RUN, "round", "stage"])}
        for step in steps[list(names)].to_dict("records"):
            values = {names[name]: value for name, value in step.items() if math.isfinite(value)}
            yield Row(slot=f"stage {index} {step['step']}", axis=names["step"], values=values)


def _checkpoints(table: pd.DataFrame, run: Run, roots: Mapping[int, float], *section: str) -> Iterator[Row]:
    """`roots` has √KL by step."""
    places = {at.name: index for index, at in enumerate(run.checkpoints)}
    for at, instrument, values in _values(table, run.checkpoints, *section):
        index, step = places[at.name], at.step
        axes = {CHECKPOINT_AXIS: index, "checkpoint/name": at.name, "checkpoint/step": step}
        if step and step in roots:  # SFT's change is from the base model, which is not on that axis.
            axes[KL_AXIS] = roots[step]
        yield Row(
            slot=" ".join([*section, instrument, str(index)]), axis=CHECKPOINT_AXIS, values=axes | values
        )


def _reward_models(table: pd.DataFrame, run: Run) -> Iterator[Row]:
    for at, instrument, values in _values(table, run.rewards, "reward_model"):
        yield Row(slot=f"{instrument} {at.name}", axis=ROUND_AXIS, values={ROUND_AXIS: at.round} | values)


def _values(
    table: pd.DataFrame, checkpoints: list[Checkpoint], *section: str
) -> Iterator[tuple[Checkpoint, str, dict[str, Any]]]:
    """What each instrument has read of each checkpoint."""
    found: dict[tuple[str, str], dict[str, Any]] = defaultdict(dict)
    for reading in table.itertuples():
        prefix = section if reading.valid else ("invalid", *section)
        name = key(
            *prefix, reading.instrument, reading.dataset, reading.metric, *filter(None, [reading.slice])
        )
        for suffix, value in zip(("", *BOUNDS), (reading.value, reading.low, reading.high), strict=True):
            found[reading.checkpoint, reading.instrument][name + suffix] = (
                value if math.isfinite(value) else None
            )
    for at in checkpoints:
        yield from ((at, name, found[at.name, name]) for name in at.measurements if (at.name, name) in found)
