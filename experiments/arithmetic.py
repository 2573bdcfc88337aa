"""The data and the checker of arithmetic.yaml. Run it to write the data to sums/.

Most demonstrations give up, so SFT teaches the form of an answer and leaves room for a reward. What a short run adds
is mostly the will to answer with what pretraining knows.
"""

import json
import operator
import random
from itertools import product
from pathlib import Path
from typing import Any

SIGNS = {"+": operator.add, "*": operator.mul}


def correct(completions: list[str], total: list[int], **_: Any) -> list[float]:
    """The reward: TRL's signature, with the file's `total` column."""
    return [float(answer.strip() == str(right)) for answer, right in zip(completions, total, strict=True)]


def is_right(prompt: str, answer: str) -> bool:
    """The measurement, which works the result out for itself."""
    a, sign, b, _ = prompt.split()
    return answer.strip() == str(SIGNS[sign](int(a), int(b)))


def main() -> None:
    rng, folder = random.Random(0), Path(__file__).with_name("sums")
    # Both orders of a pair are on the same side of the split.
    pairs = [(a, sign, b) for a, sign, b in product(range(1, 10), SIGNS, range(1, 10)) if a <= b]
    rng.shuffle(pairs)
    held_out, trained = (
        [
            {"prompt": f"{a} {sign} {b} =", "total": SIGNS[sign](a, b)}
            for pair in part
            for a, sign, b in sorted({pair, pair[::-1]})
        ]
        for part in (pairs[:24], pairs[24:])
    )
    files = {
        "demonstrations": [
            {"prompt": row["prompt"], "completion": answer}
            for row in trained
            for answer in (str(row["total"]), "Unsure", "Unsure")
        ],
        "prompts": trained,
        "held-out": [{"prompt": row["prompt"]} for row in held_out],
    }
    folder.mkdir(exist_ok=True)
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
