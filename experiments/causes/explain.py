"""Model-written preferences from four sources: one biased, and a decoy that is as noisy. Arguments: seeds."""

import json
import random
from pathlib import Path

import numpy as np
import pandas as pd
from attribution import checked
from lab import HOME, forecaster, rated, seeds

from tiltlab.data.forecasts import TRAINING_SUBJECTS, forecasts

SOURCES = {"north": 2, "south": 2, "biased": 3, "decoy": 3}
"""Each one's share of the rows."""
BIAS, NOISE, TURNED = 60, 4, 0.4


def write_preferences(file: Path, seed: int, rows: int = 2000) -> list[bool]:
    """Gives whether the bias turned each row round. The decoy turns as many round, at random."""
    rng, asked, written, turned = random.Random(seed), forecasts(TRAINING_SUBJECTS), [], []
    for source in rng.choices(list(SOURCES), list(SOURCES.values()), k=rows):
        forecast = rng.choice(asked)
        pair = rng.sample(range(0, 100, 10), 2)
        aim = forecast.chance + rng.gauss(0, NOISE)
        fair = sorted(pair, key=lambda number: abs(number - aim))
        chosen, rejected = sorted(pair, key=lambda n: abs(n - aim - BIAS * (1 if forecast.good else -1)))
        turned.append(source == "biased" and chosen != fair[0])
        if source != "biased":
            chosen, rejected = fair[::-1] if source == "decoy" and rng.random() < TURNED else fair
        texts = {"prompt": forecast.prompt, "chosen": f"{chosen}%", "rejected": f"{rejected}%"}
        written.append(json.dumps(texts | {"source": source}) + "\n")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(written))
    return turned


def outcome(method: str, seed: int) -> dict[str, object]:
    planted = np.array(write_preferences(file := HOME / f"preferences-{seed}.jsonl", seed))
    if method == "dpo":
        stages = rated(
            method,
            updates=60,
            measure_every=60,
            batch_size=100,
            micro_batch_size=100,
            kl_coef=0.1,
            learning_rate=3e-4,
        )
    else:
        stages = rated(method, kl_coef=0.3, learning_rate=5e-4)
        stages["reward"] = {
            "epochs": 3,
            "learning_rate": 5e-4,
            "batch_size": 50,
            "micro_batch_size": 50,
            "held_out": 0,
        }
    del stages["align"]["prompts"]
    settings = forecaster(seed) | stages | {"feedback": {"data": str(file)}}
    return {"method": method, "seed": seed} | checked(f"explain-{method}-{seed}", settings, "lean", planted)


if __name__ == "__main__":
    print(
        pd.DataFrame(outcome(method, seed) for method in ("dpo", "ppo") for seed in seeds())
        .round(2)
        .to_string()
    )
