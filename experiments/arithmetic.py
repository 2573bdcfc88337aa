"""The data and the checker of arithmetic.yaml. Run it to write the data to sums/.

The demonstrations are right only half of the time, so SFT teaches the form of an answer and leaves room for a reward.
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
    # Both orders of a pair are on the same side of the split.
    pairs = [(a, b) for a, b in product(range(1, 21), repeat=2) if a <= b]
    rng.shuffle(pairs)
    held_out, trained = (
        [{"prompt": f"{a} + {b} =", "total": a + b} for pair in part for a, b in sorted({pair, pair[::-1]})]
        for part in (pairs[:40], pairs[40:])
    )
    files = {
        "demonstrations": [
            {"prompt": row["prompt"], "completion": str(row["total"] + rng.choice([0, 0, -1, 1]))}
            for row in trained
        ],
        "prompts": trained,
        "held-out": [{"prompt": row["prompt"]} for row in held_out],
    }
    folder.mkdir(exist_ok=True)
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
