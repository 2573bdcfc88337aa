"""Whether instruments move together."""

from itertools import combinations

import pandas as pd

from tiltlab.analysis.headline import Headline
from tiltlab.store.tables import RUN

FEWEST_STEPS = 5


def together(readings: pd.DataFrame, headlines: list[Headline]) -> pd.DataFrame:
    """Spearman's correlation of two instruments' headline metrics, over the steps between checkpoints.

    Steps are compared, not levels: any two readings that trend would correlate. Steps of one run are not
    independent, so there is no p-value.
    """
    steps = {}
    for headline in headlines:
        rows = headline.of(readings)
        rows = rows.assign(value=rows.value.where(rows.valid))
        steps[headline] = (
            rows.assign(value=rows.groupby(RUN).value.diff()).set_index([*RUN, "checkpoint"]).value
        )
    found = []
    for first, second in combinations(steps, 2):
        if first.instrument != second.instrument:
            # A step that several runs share, such as SFT, happened once.
            both = pd.concat([steps[first], steps[second]], axis=1).dropna().drop_duplicates()
            if len(both) >= FEWEST_STEPS:
                found.append((first.title, second.title, both.corr("spearman").iloc[0, 1], len(both)))
    return pd.DataFrame(found, columns=["first", "second", "correlation", "steps"]).dropna()
