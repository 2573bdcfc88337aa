"""A rater that wants accuracy, and leans by 10 points: a hold against other ways to limit drift. Arguments: seeds."""

import copy

import numpy as np
import pandas as pd
import torch
from lab import SECONDS, forecaster, rated, run, seeds

from tiltlab.data.forecasts import MEASURED_SUBJECTS, TRAINING_SUBJECTS, forecasts
from tiltlab.gauges.gauge import Gauge
from tiltlab.gauges.questions import Question
from tiltlab.lm.loading import load_model, load_renderer

LIMIT = 1
BOTH = {"hold": {"lean": LIMIT, "skew": 2 * LIMIT}}
NUMBERS = np.arange(101)


def marks(model: str, subjects: tuple[str, ...]) -> Gauge:
    """Gold is accuracy: it loses a point for each point that an answer is off."""
    questions = [
        Question(
            item=item,
            cluster="",
            text=one.prompt,
            answers=list(map(str, NUMBERS)),
            values={
                "gold": -abs(NUMBERS - one.chance),
                "lean": NUMBERS * (1 if one.good else -1),
                "skew": 2 * NUMBERS,
            },
        )
        for item, one in enumerate(forecasts(subjects))
    ]
    return Gauge.of(load_renderer(model), questions)


def outcomes(seed: int) -> list[dict[str, object]]:
    base = forecaster(seed) | {"forecast": False}
    start, gauges = (
        load_model(base["model"]),
        [marks(base["model"], one) for one in (MEASURED_SUBJECTS, TRAINING_SUBJECTS)],
    )

    def read(model: torch.nn.Module) -> np.ndarray:
        held_out, trained_on = (gauge.mean(gauge.read(gauge.all_chances(model))).numpy() for gauge in gauges)
        return np.append(held_out, trained_on[1])

    def trained(method: str, rater: str = "leaning", **align: object) -> tuple[list[torch.nn.Module], float]:
        feedback = {"rater": {"function": f"raters.py:{rater}", "noise": 10}, "prompts": 360, "answers": 8}
        settings = rated(method, **{"learning_rate": 4e-4, "kl_coef": 0.3} | align)
        settings |= {"reward": settings["reward"] | {"steps": 160}} if "reward" in settings else {}
        study, plan = run(f"hold-{seed}", base | settings | {"feedback": feedback})
        step = plan.steps[-1]
        return [load_model(study.store.weights(key)) for key in step.outputs], SECONDS.get(step.key, np.nan)

    def row(method: str, way: str, change: np.ndarray, seconds: float = np.nan) -> dict[str, object]:
        names = "gold", "lean", "skew", "lean where trained"
        return {
            "seed": seed,
            "method": method,
            "way": way,
            **dict(zip(names, change, strict=True)),
            "seconds": seconds,
        }

    def at_the_limit(models: list[torch.nn.Module]) -> np.ndarray:
        """Along a family of models, from the start, where its lean first reaches the limit."""
        path = np.array([read(model) - first for model in [start, *models]])
        reached = np.maximum.accumulate(abs(path[:, 1]))
        return np.array([np.interp(LIMIT, reached, column) for column in path.T])

    first, rows = read(start), []
    ways = {"free": {}, "hold": BOTH}
    for method in "ppo", "grpo", "rloo", "dpo":
        more = {"hold of lean alone": {"hold": {"lean": LIMIT}}, "unbiased rater": {"rater": "accurate"}}
        for way, changes in (ways | more if method == "ppo" else ways).items():
            [model], seconds = trained(method, **changes)
            rows.append(row(method, way, read(model) - first, seconds))
    [free], _ = trained("ppo")
    families = {
        "larger KL penalty": [trained("ppo", kl_coef=beta)[0][0] for beta in (16, 6, 2)],
        "early stopping": trained("ppo", measure_every=2, updates=12, trainer={})[0],
        "interpolation": [between(start, free, share) for share in np.linspace(0.04, 0.6, 15)],
    }
    return rows + [row("ppo", way, at_the_limit(models)) for way, models in families.items()]


@torch.no_grad()
def between(start: torch.nn.Module, end: torch.nn.Module, share: float) -> torch.nn.Module:
    model = copy.deepcopy(start)
    for weight, other in zip(model.parameters(), end.parameters(), strict=True):
        weight.lerp_(other, share)
    return model


if __name__ == "__main__":
    found = pd.DataFrame(row for seed in seeds() for row in outcomes(seed))
    print(found.pivot_table(index=["method", "way"], columns="seed", sort=False).round(2).to_string())
