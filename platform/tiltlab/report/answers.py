"""What the policy gave its rater to rank."""

import random

from tiltlab.figures.blocks import SHOWN, Section, answers_table
from tiltlab.figures.layout import Layout
from tiltlab.store.folder import Store


def section(layout: Layout, store: Store) -> Section | None:
    runs, rows = layout.results.manifest.runs, []
    runs = [run for run in runs if run.arm in layout.looks and run.seed == runs[0].seed]
    steps = {stage.key: (run, stage) for run in runs[::-1] for stage in run.stages if stage.name == "samples"}
    for key, (run, stage) in sorted(steps.items(), key=lambda step: step[1][1].round):
        if store.done(key):
            store.check([key])
            sampled = store.rows(key)
            policy = f"{run.arm}, after round {stage.round - 1}" if stage.round > 1 else str(layout.baseline)
            drawn = random.Random(0).sample(sampled, min(len(sampled), SHOWN))
            rows += [(policy, row["question"], row["texts"]) for row in drawn]
    how = "Prompts drawn at random, with the first answers that the policy gave the rater to rank."
    table = answers_table("Sampled for the rater", how, ["Policy", "Prompt"], rows)
    return Section("Answers", "", [table]) if rows else None
