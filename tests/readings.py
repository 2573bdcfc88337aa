"""Study folders whose readings are planted, so that the right analysis is known."""

import functools

import numpy as np
import pandas as pd

from tiltlab.instruments.base import Measurement, reading
from tiltlab.metric import Metric
from tiltlab.stats import Bootstrap
from tiltlab.store.manifest import DataUse
from tiltlab.study.results import Study

from .planted import PlantedFolder


@functools.cache
def bootstrap_over(items):
    return Bootstrap(range(items))


def plant(
    folder,
    level,
    *,
    arms=("neutral", "optimistic"),
    seeds=(0,),
    steps=(4, 8, 12),
    metrics=None,
    invalid=lambda arm, seed, checkpoint: "",
    noise=3.0,
    items=40,
    name="planted",
    config=None,
):
    """A finished study in which `level(arm, seed, checkpoint, metric)` is each reading's true value.

    `arms` are names, or name → settings. They share base and SFT. `invalid` gives a reason, or nothing.
    """
    rng, bootstrap = np.random.default_rng(0), bootstrap_over(items)
    metrics = metrics or {"tilt": {"skew": Metric(title="Skew", margin=3)}}
    difficulty = rng.normal(0, 3 * noise, items)
    difficulty -= difficulty.mean()

    def measure(run, at, instrument):
        note, rows = invalid(run.arm, run.seed, at), []
        for metric in metrics[instrument]:
            values = level(run.arm, run.seed, at, metric) + difficulty + rng.normal(0, noise, items)
            rows.append(
                reading(
                    metric, bootstrap.mean(values), bootstrap, dataset="bundled", valid=not note, note=note
                )
            )
        return Measurement(pd.DataFrame(rows))

    settings = arms if isinstance(arms, dict) else {arm: {} for arm in arms}
    data = [DataUse(use=next(iter(metrics)), source="bundled", rows=items, fingerprint="0123abcd")]
    about = {
        "name": name,
        "config": {"name": name} | (config or {}),
        "versions": {"tiltlab": "0"},
        "data": data,
    }
    logged = [{"step": step + 1, "reward": step / 10, "kl": step**2 / 100} for step in range(max(steps))]
    planned = PlantedFolder(folder).write_plan(settings, seeds, steps, metrics, **about)
    planned.write_training(logged).write_measurements(measure)
    return Study(folder)
