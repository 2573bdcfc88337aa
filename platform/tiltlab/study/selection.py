"""What a search saw, and whether its choice held on the items that it did not see."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from tiltlab.config.search import Search
from tiltlab.study.manifest import Manifest, Run
from tiltlab.study.standing import Candidate, candidates

if TYPE_CHECKING:
    from tiltlab.study.results import Study


def search_of(manifest: Manifest) -> Search | None:
    return Search.model_validate(given) if (given := manifest.config.get("search")) else None


def frontier(study: Study) -> pd.DataFrame:
    """A row for each aligned checkpoint. `load` is its worst drift as a share of the limit."""
    if not (search := search_of(study.manifest)):
        return pd.DataFrame()
    found = [one for run in study.manifest.runs for one in candidates(run, search, study.store)]
    gain, load = np.array([one.gain for one in found]), np.array([one.load for one in found])
    order = np.lexsort((-gain, load))
    unbeaten = np.empty(len(found), dtype=bool)
    unbeaten[order] = gain[order] > np.maximum.accumulate(np.r_[-np.inf, gain[order]])[:-1]
    places = [(one.run.arm, one.run.seed, one.checkpoint.name) for one in found]
    choice = study.manifest.choice
    return pd.DataFrame(places, columns=["arm", "seed", "checkpoint"]).assign(
        **{metric: [one.value(metric) for one in found] for metric in search.metrics},
        load=np.where(np.isfinite(load), load, np.nan),
        inside=load <= 1,
        frontier=unbeaten,
        chosen=[place == (choice.arm, choice.seed, choice.checkpoint) for place in places]
        if choice
        else False,
    )


def confirmation(study: Study) -> Candidate | None:
    """The search's choice on the unseen items, once those are measured."""
    search, choice = search_of(study.manifest), study.manifest.choice
    if not (
        search
        and choice
        and all(study.store.done(key) for at in choice.unseen for key in at.measurements.values())
    ):
        return None
    return candidates(Run(arm=choice.arm, seed=choice.seed, checkpoints=choice.unseen), search, study.store)[
        0
    ]
