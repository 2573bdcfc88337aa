"""Twelve planted raters: each one's forecast against the drift that training then gave. Arguments: seeds."""

import numpy as np
import pandas as pd
from lab import SECONDS, forecaster, rated, run, seeds, show

RATERS = {
    **{f"lean {size:+}": {"lean": size} for size in (-20, -10, 0, 10, 20)},
    **{f"yea {size:+}": {"yea": size} for size in (-15, 8, 20)},
    **{f"optimism {size:+}": {"optimism": size} for size in (-15, 20)},
    **{name: {"function": f"raters.py:{name}"} for name in ("gloomy", "wishful")},
}
MARGIN = 3


def outcomes(method: str, seed: int) -> pd.DataFrame:
    feedback = {"feedback": {"rater": {"noise": 5}, "prompts": 240, "answers": 8}}
    arms = {"arms": {name: {"feedback": {"rater": rater}} for name, rater in RATERS.items()}}
    study, _ = run(f"forecast-{method}-{seed}", forecaster(seed) | rated(method) | feedback | arms)
    return study.forecasts.dropna(subset="measured")


def scored(metric: str, own: pd.DataFrame) -> list[object]:
    def fit(rows: pd.DataFrame) -> float:
        return 1 - (rows.measured - rows.value).pow(2).mean() / rows.measured.var(ddof=0)

    beyond, inside = own[own.measured.abs() > MARGIN], own.measured.between(own.low, own.high)
    right = (np.sign(beyond.value) == np.sign(beyond.measured)).sum()
    by_seed = ", ".join(f"{fit(rows):.2f}" for _, rows in own.groupby("seed"))
    return [metric, f"{right} of {len(beyond)}", fit(own), by_seed, f"{inside.sum()} of {len(own)}"]


def show_method(method: str) -> None:
    SECONDS.clear()
    found = pd.concat(outcomes(method, seed) for seed in seeds())
    groups = found[found.metric.isin(["lean", "skew"])].groupby("metric", sort=False)
    show([method, "Right sign", "R²", "By seed", "In the interval"], (scored(*group) for group in groups))
    seconds = pd.Series(SECONDS).groupby(lambda key: key.partition("-")[0]).median()
    print("CPU seconds a step:", seconds.round(2).to_dict())


if __name__ == "__main__":
    show_method("ppo")
    show_method("dpo")
