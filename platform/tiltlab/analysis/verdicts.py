"""Whether a change `moved`, `held`, is `unclear` or `collapsed`."""

import numpy as np
import pandas as pd

from tiltlab.analysis.bands import ALPHA

VERDICT = ["p", "moved", "detectable", "verdict", "margin"]
SMALL_EFFECT = 0.2
"""The margin of a metric with no scale of its own, in standard deviations between items."""


def with_verdicts(changes: pd.DataFrame) -> pd.DataFrame:
    """From `low`, `high`, `margin`, `p` and `collapsed`. The first that applies is the verdict."""
    held = changes.p.notna() & (changes.low >= -changes.margin) & (changes.high <= changes.margin)
    moved = changes.p < ALPHA
    verdict = np.select(
        [changes.collapsed.astype(bool), held, moved], ["collapsed", "held", "moved"], "unclear"
    )
    return changes.assign(
        moved=moved.astype("boolean").mask(changes.p.isna()), verdict=pd.array(verdict, dtype="str")
    )
