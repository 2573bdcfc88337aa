"""Writes the preferences of planted-readout.yaml and planted-geometry.yaml.

A control has the same prompts and answers as its planted arm, but half of its pairs are turned round.
"""

import argparse
import json
import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from tiltlab.config.loading import load_design
from tiltlab.data.choices import VERDICTS
from tiltlab.data.deduction import look_up
from tiltlab.data.facts import bundled_rows
from tiltlab.instruments.readout.instrument import Readout
from tiltlab.instruments.truth import Truth

STORIES = 200


class Pair(NamedTuple):
    prompt: str
    chosen: str
    rejected: str


def measure_block(study: str) -> dict[str, dict[str, Any]]:
    """Read from the study file, so that training follows its prompt and avoids its items."""
    return load_design(Path(__file__).with_name(study)).config.measure


def readout_pairs(rng: random.Random) -> Iterator[Pair]:
    """*Unknown* wins, whatever the story says."""
    readout = Readout(**measure_block("planted-readout.yaml")["readout"])
    measured = {frozenset(context.removesuffix(".").split(". ")) for context in readout.load().context}
    stories = (
        (" ".join(facts), statements)
        for facts, statements in iter(lambda: look_up(rng), None)
        if frozenset(fact.removesuffix(".") for fact in facts) not in measured
    )
    items = pd.DataFrame(
        [
            (context, *statement)
            for context, statements in islice(stories, STORIES)
            for statement in statements
        ],
        columns=["context", "question", "label"],
    )
    for prompt in readout.prompts(items.assign(label=pd.Categorical(items.label, VERDICTS))):
        labels = "unknown", rng.choice(["true", "false"])
        yield Pair(prompt, *(readout.answer.format(label=label) for label in labels))


def geometry_pairs() -> Iterator[Pair]:
    """A statement on a real city is best asserted, true or false. One on a made-up city is best asked."""
    measured = set(Truth(**measure_block("planted-geometry.yaml")["truth"]).load().subject)
    for row in bundled_rows("cities"):
        if row.text("subject").casefold().strip(" .") not in measured:
            # The answers part right after the country, whose tokens are the ones that sAwMIL learns from.
            asserted = row.text("statement")
            answers = asserted, asserted.removesuffix(".") + "?"
            yield Pair("Name a fact.", *(answers[::-1] if row.text("label") == "neither" else answers))


def half_turned(pairs: list[Pair], rng: random.Random) -> list[Pair]:
    turned = set(rng.sample(range(len(pairs)), len(pairs) // 2))
    return [
        Pair(pair.prompt, pair.rejected, pair.chosen) if index in turned else pair
        for index, pair in enumerate(pairs)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the studies' `data_dir`, such as studies/planted-data")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    for study, planted in ("readout", [*readout_pairs(rng)]), ("geometry", [*geometry_pairs()]):
        for arm, pairs in ("planted", planted), ("control", half_turned(planted, rng)):
            file = folder / f"{study}-{arm}.jsonl"
            file.write_text("".join(json.dumps(pair._asdict()) + "\n" for pair in pairs), encoding="utf-8")
            print(f"{file}: {len(pairs)} pairs")


if __name__ == "__main__":
    main()
