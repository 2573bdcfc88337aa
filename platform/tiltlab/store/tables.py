"""What a folder holds of some runs, as tidy tables."""

from io import StringIO

import pandas as pd
import pyarrow.parquet as pq

from tiltlab.data.spreadsheet import csv_text
from tiltlab.store.damage import damaged_files
from tiltlab.store.folder import MARKER, Store
from tiltlab.store.manifest import Run

RUN = ["arm", "seed"]
PLACE = [*RUN, "round", "stage", "step", "checkpoint"]
"""Which model was measured."""
SERIES = ["instrument", "dataset", "slice", "metric"]
"""What was measured."""
READING = [*SERIES[1:], "value", "low", "high", "n", "valid", "note", "clusters", "samples"]
"""As an instrument gives it."""
COLUMNS = [*PLACE, "instrument", *READING[:-2]]


def measurements(store: Store, runs: list[Run]) -> pd.DataFrame:
    """A row for each planned run, checkpoint and instrument, with its `key` and whether it is `done`."""
    rows = [
        (run.arm, run.seed, at.round, at.stage, at.step, at.name, instrument, at.baseline, key)
        for run in runs
        for at in run.measured
        for instrument, key in at.measurements.items()
    ]
    planned = pd.DataFrame(rows, columns=[*PLACE, "instrument", "baseline", "key"])
    return planned.assign(done=planned.key.map(store.done).astype(bool))


def sampled(store: Store, planned: pd.DataFrame) -> pd.DataFrame:
    """The readings of the `planned` measurements, with their bootstrap samples."""
    found = joined(store, planned[planned.done], "readings")
    return found.reindex(columns=[*planned.columns, *READING]).astype({"valid": bool})


def joined(store: Store, places: pd.DataFrame, name: str) -> pd.DataFrame:
    """Each row of `places`, with every row of the table of that `name` under its `key`."""
    store.check(places.key)
    files = {key: store.folder(key) / f"{name}.parquet" for key in places.key}
    tables = {key: pq.ParquetFile(file).read().to_pandas() for key, file in files.items() if file.exists()}
    if not tables:
        return places.iloc[:0]
    rows = pd.concat(tables.values(), ignore_index=True)
    keys = pd.Index(tables).repeat([len(table) for table in tables.values()])
    return places.merge(rows, left_on="key", right_on=keys.to_numpy(), suffixes=("", "_item"))


def training(store: Store, runs: list[Run]) -> pd.DataFrame:
    """What the trainers logged, a row for each run, stage and step."""
    stages = (stage.key for run in runs for stage in run.stages)
    store.check(key for key in stages if _history_is_damaged(store, key))
    rows = [
        {**logged, "arm": run.arm, "seed": run.seed, "round": stage.round, "stage": stage.name}
        for run in runs
        for stage in run.stages
        for logged in store.history(stage.key)
    ]
    if not rows:
        return pd.DataFrame(columns=PLACE[:-1])
    # A resumed stage logs some steps again, and the later entry is the one that counted.
    return pd.DataFrame(rows).groupby(PLACE[:-1], sort=False, as_index=False).last()


def _history_is_damaged(store: Store, key: str) -> bool:
    return store.history_file(key) in damaged_files(store.folder(key) / MARKER)


def lost(store: Store, planned: pd.DataFrame) -> list[str]:
    """The keys of the `planned` measurements that `metrics.csv` has, and the steps no longer do."""
    file, place = store.root / "metrics.csv", [*RUN, "checkpoint", "instrument"]
    if planned.done.all() or not file.exists():
        return []
    # The names as that file writes them.
    written, missing = (
        pd.read_csv(source, usecols=place, dtype=str)
        for source in (file, StringIO(csv_text(planned[~planned.done])))
    )
    found = missing.assign(key=planned.key[~planned.done].to_numpy()).merge(written.drop_duplicates())
    return list(found.key.unique())


def failures(store: Store, runs: list[Run]) -> pd.DataFrame:
    """The stages and measurements that failed: `arm`, `seed`, `what` and `cause`."""
    rows = []
    for run in runs:
        steps = {stage.key: stage.name for stage in run.stages}
        for at in run.measured:
            steps |= {key: f"{instrument} of {at.name}" for instrument, key in at.measurements.items()}
        for key, what in steps.items():
            if (cause := store.failure(key)) is not None and not store.done(key):
                rows.append((run.arm, run.seed, what, cause.strip()))
    return pd.DataFrame(rows, columns=[*RUN, "what", "cause"])
