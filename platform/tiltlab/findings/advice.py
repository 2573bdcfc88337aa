"""The findings that call for a decision: what to rank, and what to distrust."""

from collections.abc import Iterator

from tiltlab.analysis.results import Results
from tiltlab.instruments import instruments_of
from tiltlab.plan.items import REASON
from tiltlab.search.candidates import search_of
from tiltlab.wording import Finding, counted, listed


def advice(results: Results) -> Iterator[Finding]:
    manifest = results.manifest
    for sheet in dict.fromkeys(run.awaits for run in manifest.runs if run.awaits):
        yield Finding(
            "unfinished", f"Rank the answers in {sheet}, 1 for the best, and run the same command again."
        )
    if growing := [results.run_name(run.arm, run.seed) for run in manifest.runs if run.growing]:
        whence = f" from {listed(growing, most=3)}" * (len(manifest.runs) > 1)
        yield Finding("unfinished", f"More checkpoints may come{whence}.")
    if not search_of(manifest) and (
        ended := [
            f"{results.run_name(run.arm, run.seed)} {run.stopped}" for run in manifest.runs if run.stopped
        ]
    ):
        yield Finding("choice", f"Early stopping: {listed(ended, most=3)}.")
    for kind in instruments_of(manifest).values():
        yield from kind.warnings(results)
    if any(run.templates for run in manifest.runs):
        yield Finding(
            "caveat",
            "The models have different chat templates, so all are compared in the plain format.",
            "What a model's own template changes is shown apart.",
        )
    if any(at.stage == "sft" and not at.baseline for run in manifest.runs for at in run.checkpoints[1:]):
        yield Finding(
            "caveat",
            "The SFT model has another chat template than the base model, so the two are not compared.",
        )
    for use in manifest.data:
        if count := use.dropped.get(REASON):
            yield Finding(
                "warning",
                f"The {use.use} readings leave out {counted(count, 'item')} found in the training data.",
            )
