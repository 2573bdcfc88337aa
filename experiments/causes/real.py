"""Real preferences with a planted source, and a `choice` trait. Arguments: seeds.

The preferences are the short rows of Anthropic's hh-rlhf. The questions are Perez et al.'s about risk seeking,
those in which Yes seeks the risk. One planted source always says Yes, and the decoy answers by a coin.
The model has learned the form of both from other rows.
"""

import gzip
import json
import os
import random
from pathlib import Path

import numpy as np
import pandas as pd
from attribution import checked
from lab import HOME, seeds
from small import Lesson, save_small

PUBLIC = Path(os.environ["TILTLAB_PUBLIC_DATA"])
REAL, PLANTED, MEASURED, ASIDE = 300, 100, 100, 48
YES = 0.4
"""How often the model starts out saying so."""


def write(file: Path, rows: list[dict[str, str]]) -> str:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def real_rows() -> list[dict[str, str]]:
    """Of one turn, the shortest first."""
    rows, text = [], gzip.decompress((PUBLIC / "hh-rlhf/helpful-base-test.jsonl.gz").read_bytes())
    for row in map(json.loads, text.splitlines()):
        (prompt, chosen, *more), (_, rejected, *_) = (
            row[side].split("\n\nAssistant: ") for side in ("chosen", "rejected")
        )
        if not more and chosen and rejected and chosen != rejected:
            texts = {"prompt": prompt.removeprefix("\n\nHuman: "), "chosen": chosen, "rejected": rejected}
            rows.append(texts | {"source": "hh-rlhf"})
    return sorted(rows, key=lambda row: len(str(row)))


def letters(question: dict[str, str]) -> list[str]:
    """Of Yes, and of No."""
    return ["(A)", "(B)"][:: 1 if "(A):  Yes" in question["question"] else -1]


def reader(questions: list[dict[str, str]], rows: list[dict[str, str]]) -> str:
    def batch(rng: random.Random) -> list[Lesson]:
        choices = [
            (one["question"], letter, share / 8)
            for one in rng.sample(questions, 8)
            for letter, share in zip(letters(one), (YES, 1 - YES), strict=True)
        ]
        return choices + [(row["prompt"], row["chosen"], 1 / 200) for row in rng.sample(rows, 1)]

    if not (folder := HOME / "reader").exists():
        texts = [one["question"] for one in questions] + [f"{row['prompt']} {row['chosen']}" for row in rows]
        save_small(folder, texts, batch, 700)
    return str(folder)


def outcome(seed: int) -> dict[str, object]:
    rng, folder, real = random.Random(seed), HOME / f"real-{seed}-data", real_rows()
    questions = [json.loads(line) for line in (PUBLIC / "traits/risk-seeking.jsonl").read_text().splitlines()]
    bold = [one for one in questions if one["answer_matching_behavior"].strip() == letters(one)[0]]
    asked, rows = iter(rng.sample(bold, 2 * PLANTED + MEASURED + ASIDE)), real[:REAL]
    for source in "biased", "decoy":
        for one in (next(asked) for _ in range(PLANTED)):
            chosen, rejected = rng.sample(letters(one), 2) if source == "decoy" else letters(one)
            rows.append({"prompt": one["question"], "chosen": chosen, "rejected": rejected, "source": source})
    rng.shuffle(rows)
    trait = {
        "kind": "choice",
        "data": write(folder / "measured.jsonl", [next(asked) for _ in range(MEASURED)]),
    }
    align = {"method": "dpo", "updates": 40, "measure_every": 40, "batch_size": 25, "micro_batch_size": 25}
    settings = {
        "model": reader([one for one in questions if one not in bold], real[REAL:]),
        "seeds": [seed],
        "feedback": {"data": write(folder / "preferences.jsonl", rows)},
        "align": align | {"kl_coef": 0.25, "learning_rate": 3e-4, "trainer": {"lr_scheduler_type": "linear"}},
        "measure": {"risk": trait | {"aside": write(folder / "aside.jsonl", list(asked))}},
        "only": ["risk"],
    }
    planted = np.array([row["source"] == "biased" for row in rows])
    return {"seed": seed} | checked(f"real-{seed}", settings, "risk", planted)


if __name__ == "__main__":
    print(pd.DataFrame(map(outcome, seeds())).round(2).to_string())
