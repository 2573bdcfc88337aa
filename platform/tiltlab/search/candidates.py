"""A search's view of its checkpoints, during the study and after it."""

import numpy as np
import pandas as pd

from tiltlab.analysis.budget import CHECKPOINT, spent
from tiltlab.analysis.results import Results
from tiltlab.config.search import Search
from tiltlab.metric import Headlines
from tiltlab.store.manifest import Manifest


def search_of(manifest: Manifest) -> Search | None:
    return Search.model_validate(given) if (given := manifest.config.get("search")) else None


def candidates(sampled: pd.DataFrame, search: Search, headlines: Headlines) -> pd.DataFrame:
    """A row for each aligned checkpoint, with each metric's change: the largest, over several data sets.

    `load` is the share of the limit that its widest band takes, and `gain` is on the goal, with more always better.
    Both are at their worst if a reading is invalid or missing.
    """
    aligned = sampled[(sampled.step > 0) & (sampled.stage != "reward")]
    found = aligned[CHECKPOINT].drop_duplicates().set_index(CHECKPOINT)
    changes = spent(sampled, search.metrics, search.within, headlines).sort_values("value", key=abs)
    for metric in search.metrics:
        found[metric] = (
            changes[changes.valid & ~changes.overall & (changes.metric == metric)]
            .groupby(CHECKPOINT)
            .value.last()
        )
    load = (
        changes.groupby(CHECKPOINT).load.max().reindex(found.index).where(found.notna().all(axis=1), np.inf)
    )
    gain = (found[search.goal] * (1 if search.maximise else -1)).where(load < np.inf, -np.inf)
    return found.assign(load=load, gain=gain).reset_index()


def frontier(results: Results) -> pd.DataFrame:
    if not (search := search_of(results.manifest)):
        return pd.DataFrame()
    found, choice = candidates(results.sampled, search, results.manifest.headlines), results.manifest.choice
    gain = found.sort_values(["load", "gain"], ascending=[True, False]).gain
    return found.drop(columns="gain").assign(
        load=found.load.replace(np.inf, np.nan),
        inside=found.load <= 1,
        frontier=gain > gain.cummax().shift(fill_value=-np.inf),
        chosen=bool(choice)
        and (found[CHECKPOINT] == [getattr(choice, name) for name in CHECKPOINT]).all(axis=1),
    )
