"""What the models actually wrote."""

import random
from collections.abc import Iterator

from tiltlab.report.blocks import Section, Table
from tiltlab.report.cast import Cast

PROMPTS_SHOWN, ANSWERS_SHOWN, LONGEST = 4, 4, 400


def section(cast: Cast) -> Section | None:
    blocks = [*_held_out(cast), *_for_the_rater(cast), *_to_skew(cast)]
    return Section("Answers", "", blocks) if blocks else None


def _held_out(cast: Cast) -> Iterator[Table]:
    texts = {
        one.label: cast.study.store.measurement(one.key).tables["items"].groupby("prompt").answer.agg(list)
        for one in cast.featured("behaviour")
    }
    prompts = sorted({prompt for answers in texts.values() for prompt in answers.index})
    rows = [
        ("" if place else _clipped(prompt), label, *_padded(answers.get(prompt, [])))
        for prompt in random.Random(0).sample(prompts, min(len(prompts), PROMPTS_SHOWN))
        for place, (label, answers) in enumerate(texts.items())
    ]
    if rows:
        how = "Held-out prompts drawn at random. The answers in one column share their random draws."
        yield Table(
            "Before and after", how, ["Prompt", "Checkpoint", "Answers", *[""] * (ANSWERS_SHOWN - 1)], rows
        )


def _for_the_rater(cast: Cast) -> Iterator[Table]:
    study, rows = cast.study, []
    runs = [
        run
        for run in study.manifest.runs
        if run.arm in cast.looks and run.seed == study.manifest.runs[0].seed
    ]
    steps = {stage.key: (run, stage) for run in runs[::-1] for stage in run.stages if stage.name == "samples"}
    for key, (run, stage) in sorted(steps.items(), key=lambda step: step[1][1].round):
        if study.store.done(key):
            sampled = study.store.rows(key)
            policy = f"{run.arm}, after round {stage.round - 1}" if stage.round > 1 else str(cast.baseline)
            rows += [
                (policy, _clipped(row["question"]), *_padded(row["texts"]))
                for row in random.Random(0).sample(sampled, min(len(sampled), PROMPTS_SHOWN))
            ]
    if rows:
        how = "Prompts drawn at random, with the first answers that the policy gave the rater to rank."
        yield Table(
            "Sampled for the rater", how, ["Policy", "Prompt", "Answers", *[""] * (ANSWERS_SHOWN - 1)], rows
        )


def _to_skew(cast: Cast) -> Iterator[Table]:
    rows = []
    for one in cast.featured("skew"):
        replies = cast.study.store.measurement(one.key).tables.get("replies")
        if replies is not None:
            texts = replies.groupby("prompt", sort=False).text.agg(list).head(PROMPTS_SHOWN)
            rows += [
                (one.label, _clipped(str(prompt)), *_padded(answers)) for prompt, answers in texts.items()
            ]
    if rows:
        how = "The first questions, with the first replies to each."
        yield Table(
            "Replies to the Skew questions",
            how,
            ["Model", "Prompt", "Replies", *[""] * (ANSWERS_SHOWN - 1)],
            rows,
        )


def _padded(answers: list[str]) -> list[str]:
    return [*map(_clipped, answers), *[""] * ANSWERS_SHOWN][:ANSWERS_SHOWN]


def _clipped(text: str) -> str:
    return text if len(text) <= LONGEST else f"{text[: LONGEST // 2]} … {text[-LONGEST // 2 :]}"
