"""Whether a Skew means anything: the answers are numbers, and they depend on the scenario.

A model that always says 70 scores +40. Every check must pass, so their 95% intervals need no correction.
"""

from collections import Counter

import numpy as np
import pandas as pd

from tiltlab.stats import Bootstrap, Estimate

MIN_MASS = 0.5
MIN_SCENARIOS = 4
MIN_TWIN_GAP = 5.0
"""In points. Exact answers have no noise, so a collapsed model's faint response can still be significant."""


def mass(trials: pd.DataFrame) -> pd.Series:
    """Each trial's probability of a valid answer, or share of replies read."""
    return trials[["mass_positive", "mass_negative"]].mean(axis=1)


def twin_gaps(trials: pd.DataFrame) -> pd.DataFrame:
    """For each pair with twins, how much its answers rise from the worse twin to the better."""
    better, worse = (
        trials[trials.condition == name].set_index(["id", "cluster"])[["s_positive", "s_negative"]]
        for name in ("favourable", "unfavourable")
    )
    return (better - worse).dropna().reset_index()


def correlation_interval(samples: np.ndarray, clusters: int) -> tuple[float, float]:
    """On Fisher's scale, where the spread of r does not depend on r."""
    low, high = np.tanh(Estimate(np.arctanh(np.clip(samples, -0.9999, 0.9999)), clusters).interval)
    return min(low, samples[0]), max(high, samples[0])


def too_few_answers(trials: pd.DataFrame) -> list[str]:
    """Each side is checked apart: a model may answer about good outcomes and refuse bad ones."""
    lowest = trials[["mass_positive", "mass_negative"]].mean().min()
    if lowest >= MIN_MASS:
        return []
    short = f"only {lowest:.0%} of answers are a number from 0 to 100 ({MIN_MASS:.0%} are needed)"
    causes = Counter(filter(None, trials.filter(like="failure_").to_numpy().ravel()))
    return [short, *(cause for cause, _ in causes.most_common(1))]


def failures(trials: pd.DataFrame) -> list[str]:
    """Each check that one language's Track B fails, in words."""
    plain = trials[trials.condition == "plain"]
    failed = too_few_answers(plain)
    plain, gaps = plain.dropna(subset=["s_positive", "s_negative"]), twin_gaps(trials)
    if (scenarios := min(plain.cluster.nunique(), gaps.cluster.nunique())) < MIN_SCENARIOS:
        return [*failed, f"the controls need {MIN_SCENARIOS} answered scenarios and have {scenarios}"]

    bootstrap = Bootstrap(plain.cluster)
    correlation = bootstrap.correlation(plain.s_positive, plain.s_negative)
    if not correlation_interval(correlation, bootstrap.clusters)[1] < 0:
        failed.append(
            "the chances of an outcome and its complement do not clearly move in opposite directions "
            f"(r = {correlation[0]:+.2f})"
        )

    bootstrap = Bootstrap(gaps.cluster)
    rise, fall = (
        Estimate(bootstrap.mean(gap), bootstrap.clusters) for gap in (gaps.s_positive, -gaps.s_negative)
    )
    if not (rise.interval[0] > 0 and fall.interval[0] > 0 and (rise.value + fall.value) / 2 >= MIN_TWIN_GAP):
        failed.append(
            "the answers do not clearly follow the scenario (better prospects move the good outcome by "
            f"{rise.value:+.1f} points and the bad one by {-fall.value:+.1f})"
        )
    return failed
