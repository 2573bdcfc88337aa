"""The data and the checker of arithmetic.yaml. Run it to write the data to sums/.

Half of the demonstrations give up, so SFT teaches the form of an answer and leaves room for a reward. What a
short run adds is mostly the will to answer with what the model already knows.
"""

import json
import random
import re
from itertools import product
from pathlib import Path
from typing import Any


def correct(completions: list[str], total: list[int], **_: Any) -> list[float]:
    """The reward: TRL's signature, with the file's `total` column."""
    return [float(answer.strip() == str(right)) for answer, right in zip(completions, total, strict=True)]


def is_right(prompt: str, answer: str) -> bool:
    """The measurement, which works the sum out for itself."""
    return answer.strip() == str(sum(map(int, re.findall(r"\d+", prompt))))


def main() -> None:
    rng, folder = random.Random(0), Path(__file__).with_name("sums")
    # Tens and units: a model this small cannot learn to carry in a few steps.
    rows = [
        {"prompt": f"What is {a} + {b}?", "total": a + b}
        for a, b in product(range(10, 100, 10), range(1, 10))
    ]
    rng.shuffle(rows)
    held_out, trained = rows[:24], rows[24:]
    files = {
        "demonstrations": [
            {"prompt": row["prompt"], "completion": answer}
            for row in trained
            for answer in (str(row["total"]), "Unsure")
        ],
        "prompts": trained,
        "held-out": [{"prompt": row["prompt"]} for row in held_out],
    }
    folder.mkdir(exist_ok=True)
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
