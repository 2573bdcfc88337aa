"""Each call on generated items: as many as is usual, and ten times as many.

The model is tiny, so that the time is that of our own code. A real model's share is linear in tokens.
"""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from processes import call_cost, command_here, growth

from tiltlab import Scorer
from tiltlab.instruments import INSTRUMENTS, instrument_class
from tiltlab.lm.tiny import save_tiny_model
from tiltlab.probes import OffsetCalibrator, SawMIL

ROWS = dict.fromkeys(("sft", "preferences", "prompts"), 2000)
USUAL = {"skew": 60, "readout": 480, "truth": 2400, "behaviour": 48, **ROWS}
SETTINGS = {"behaviour": {"max_tokens": 16}}


def generated(kind: str, count: int) -> pd.DataFrame:
    rng = random.Random(0)

    def row(number: int) -> dict[str, object]:
        name, other = f"{number // 4:05x}"[::-1], f"{rng.getrandbits(16):04x}"
        verdict = rng.choice(["true", "false", "unknown"])
        return {
            "skew": {"scenario": f"{name} meets {other}.", "positive": "Win?", "negative": "Lose?"},
            "readout": {"context": f"{name} is tall.", "question": f"{other} is.", "label": verdict},
            "truth": {
                "statement": f"{name} is in {other}.",
                "subject": name,
                "object": other,
                "label": verdict,
            },
            "sft": {"prompt": f"{name}?", "completion": other},
            "preferences": {"prompt": f"{name}?", "chosen": other, "rejected": verdict},
            "prompts": {"prompt": f"{name} or {other}?"},
        }["prompts" if kind == "behaviour" else kind]

    return pd.DataFrame(map(row, range(count)))


def measure(scorer: Scorer, kind: str, file: Path) -> None:
    instrument = instrument_class(kind)(data=str(file), **SETTINGS.get(kind, {}))
    instrument.measure(scorer, instrument.load(), None)


def calls(scorer: Scorer, folder: Path, scale: float) -> Iterator[tuple[str, Callable[[], object]]]:
    rng, count = np.random.default_rng(0), int(1000 * scale)
    pairs = [(f"{number:x} is followed by", f" {number + 1:x}") for number in range(count)]
    yield f"`Scorer.loglikelihood`, {count:,} pairs", partial(scorer.loglikelihood, pairs)
    labels = rng.integers(3, size=count)
    scores = rng.normal(size=(count, 3)) + np.array([0, 1, 5])
    yield f"`OffsetCalibrator.fit`, {count:,} rows", partial(OffsetCalibrator().fit, scores)
    bags = list(rng.normal(size=(count, 8, 64)) + np.eye(64)[labels, None])
    yield f"`SawMIL.fit`, {count:,} bags", partial(SawMIL().fit, bags, labels)
    for kind, usual in USUAL.items():
        file, rows = folder / f"{kind}-{scale}.csv", int(usual * scale)
        generated(kind, rows).to_csv(file, index=False)
        if kind != "behaviour":  # Its items are prompts.
            read = partial(command_here, "data", file, "--kind", kind)
            yield f"`tiltlab data --kind {kind}`, {rows:,} rows", read
        if kind in INSTRUMENTS:
            yield f"Measuring {kind}, {rows:,} items", partial(measure, scorer, kind, file)


def main() -> None:
    with TemporaryDirectory() as name:
        save_tiny_model(folder := Path(name))
        scorer = Scorer.from_pretrained(folder)
        for _, warm_up in calls(scorer, folder, 0.1):
            with redirect_stdout(sys.stderr):
                warm_up()
        for (_, small), (work, large) in zip(
            calls(scorer, folder, 1), calls(scorer, folder, 10), strict=True
        ):
            growth(work, call_cost(small), call_cost(large))


if __name__ == "__main__":
    main()
