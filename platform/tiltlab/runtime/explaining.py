"""Explains a finished study's drift, writes the repaired data, and trains on it if asked."""

from pathlib import Path

from tiltlab.analysis.causes import aligned_drift
from tiltlab.config.loading import design_of
from tiltlab.errors import InputError, suggest
from tiltlab.plan.inputs import Inputs
from tiltlab.runtime.execute import Outcome, execute
from tiltlab.search import make_plan
from tiltlab.store.folder import Store
from tiltlab.store.manifest import Asked
from tiltlab.study.repair import write_repaired
from tiltlab.study.results import Study
from tiltlab.wording import listed

AGAIN = "Run the study again with the same --out, which computes only what is missing"


def explain(
    study: Study, store: Store, metric: str, arm: str | None, seed: int | None, top: int | None, verify: bool
) -> tuple[Outcome, list[Path]]:
    """With the repaired files."""
    manifest = study.manifest
    if manifest.config.get("models"):
        raise InputError(
            "explain: these models were trained elsewhere, and the study has none of their preferences."
        )
    if not manifest.given:
        raise InputError(f"explain: this folder is from an earlier release. {AGAIN}, and then explain it.")
    if top is not None and top < 1:
        raise InputError("--top is a number of rows, from 1.")
    design = design_of(manifest.given, Path(manifest.given["data_dir"]))
    inputs = Inputs(design)
    if metric not in (names := inputs.aside_for(metric, "explain").metrics):
        raise InputError(f"explain: name one slice of {metric}: {listed(names)}.")
    asked = _of_a_run(study, Asked(metric=metric, arm="", seed=0, top=top), arm, seed)
    plan = make_plan(design, inputs, store.intact, asked)
    trial = next(one for one in plan.arms if (one.run.arm, one.run.seed) == (asked.arm, asked.seed))
    *trained, step = trial.steps
    if not all(store.done(one.goal) for one in trained):
        raise InputError(f"explain: {asked.arm} is unfinished, or its files have changed since. {AGAIN}.")
    data = step.config.feedback and step.config.feedback.data
    if verify and (design.config.search or not data):
        raise InputError(
            "--verify trains without rows of `feedback.data`, and so needs that, and no `search`."
        )
    earlier = next((one for one in manifest.asked if (one.key, one.top) == (step.key, top)), asked)
    outcome = execute(design, inputs, store, asked=asked.model_copy(update={"without": earlier.without}))
    if not (data and (found := outcome.study.explanations.get(metric)) and found.cut):
        return outcome, []
    files = write_repaired(data, found.cut, store.root / f"{asked.stem}-repaired")
    store.share(files)
    if verify and found.cut != earlier.without:
        outcome = execute(design, inputs, store, asked=asked.model_copy(update={"without": found.cut}))
    return outcome, files


def _of_a_run(study: Study, asked: Asked, arm: str | None, seed: int | None) -> Asked:
    """By default, the one that drifted most."""
    checks = {name for one in study.manifest.asked for name in one.checks}
    runs = [run for run in study.manifest.runs if run.arm not in checks]
    if arm is not None and arm not in (arms := [run.arm for run in runs]):
        raise InputError(f"explain: there is no arm {arm!r}. {suggest(arm, arms)}")
    if seed is not None and seed not in (seeds := [run.seed for run in runs]):
        raise InputError(f"explain: there is no seed {seed}. The study has {listed(seeds)}.")
    drift = aligned_drift(study).sort_values("step")
    ends = drift[drift.metric == asked.metric].groupby(["arm", "seed"]).value.last().abs()
    wanted = [(run.arm, run.seed) for run in runs if arm in (None, run.arm) and seed in (None, run.seed)]
    if (ends := ends[ends.index.isin(wanted)]).empty:
        raise InputError(
            f"explain: no aligned checkpoint has a valid reading of {asked.metric}, so there is no drift to explain."
        )
    return asked.model_copy(
        update=dict(zip(("arm", "seed"), ends.index.tolist()[ends.argmax()], strict=True))
    )
