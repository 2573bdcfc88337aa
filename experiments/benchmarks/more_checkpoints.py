"""Planning, analysis and the report on 100 checkpoints and on 1,000; and training and measuring ten times as many.

The large studies are planned in earnest. Their results are the smoke study's, made valid and given noise.
"""

import argparse
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import cache, partial
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import yaml
from processes import call_cost, command_cost, command_here, growth
from transformers import TrainerState

import tiltlab
from tiltlab.api import lay_out
from tiltlab.config.loading import load_design
from tiltlab.lm.tiny import save_tiny_model
from tiltlab.plan.prepare import prepare
from tiltlab.plan.trials import Plan
from tiltlab.store.folder import Store

QUICK = "measure.readout.data.limit=24", "wandb.mode=disabled"
VARIANTS = 23
"""How many different results an instrument has. The checkpoints take them in turn, as hard links."""


def study_file(folder: Path, arms: int, checkpoints: int) -> Path:
    """The smoke study, made larger."""
    study = yaml.safe_load(files("tiltlab.config").joinpath("studies/smoke.yaml").read_text())
    study["arms"] = {f"arm{arm}": {"feedback.rater.optimism": arm / 4} for arm in range(arms)}
    study["align"]["updates"] = checkpoints
    file = folder / f"{arms}-{checkpoints}.yaml"
    file.write_text(yaml.safe_dump(study | {"wandb": {"mode": "disabled"}}))
    return file


def fill(plan: Plan, store: Store, smoke: Path) -> None:
    source = tiltlab.load(smoke)
    measured = source.measurements.groupby(["stage", "instrument"]).key.last()
    rng = np.random.default_rng(0)

    @cache
    def variant(stage: str, instrument: str, number: int) -> Path:
        real = source.store.tables(measured[stage, instrument])
        samples = [
            each + rng.normal(0, 0.1) + rng.normal(0, 0.05, len(each)) for each in real["readings"].samples
        ]
        readings = real["readings"].assign(samples=samples, value=[each[0] for each in samples])
        key = f"variant-{stage}-{instrument}-{number}"
        store.save_tables(key, real | {"readings": readings.assign(valid=readings.value.notna())})
        return store.folder(key)

    for number, task in enumerate(plan.tasks):
        for step in task.steps:
            folder = variant(task.checkpoint.stage, step.name, number % VARIANTS)
            shutil.copytree(folder, store.folder(step.key), copy_function=os.link)
    stages = {stage.name: stage.key for stage in source.manifest.runs[0].stages}
    for step in plan.steps:
        if step.kind in ("samples", "feedback", "forecast"):
            shutil.copytree(source.store.folder(stages[step.kind]), store.folder(step.key))
            continue
        for key in step.key, *step.exports.values():
            store.folder(key).mkdir(exist_ok=True)
            store.commit(key)
        lines = (f'{{"step": {at}, "reward": {rng.random()}, "kl": {at / 10}}}\n' for at in step.exports)
        store.history_file(step.key).write_text("".join(lines))


def calls(
    folder: Path, smoke: Path, arms: int, checkpoints: int
) -> Iterator[tuple[str, Callable[[], object]]]:
    file = study_file(folder, arms, checkpoints)
    design, out = load_design(file, []), file.with_suffix("")
    yield "`run --dry-run`", partial(command_here, "run", file, "--out", out, "--dry-run")
    inputs, plan, store = lay_out(design, out)
    prepare(design, inputs, plan, store)
    fill(plan, store, smoke)
    yield "`status`", partial(command_here, "status", out)
    yield "`tiltlab.load(...).findings`", lambda: tiltlab.load(out).findings
    yield "`report`", partial(command_here, "report", out)


def callback_on(models: list[Path], output_dir: Path) -> None:
    """What `DriftCallback` does for a trainer that starts from the first model and saves each of them."""
    callback = tiltlab.DriftCallback(QUICK, only="readout", baseline=models[0])
    args = SimpleNamespace(output_dir=output_dir, save_strategy="steps")
    callback.on_train_begin(args, TrainerState(), None, processing_class=True)
    for step, model in enumerate(models, 1):
        shutil.copytree(model, output_dir / f"checkpoint-{step}")
        callback.on_save(args, TrainerState(global_step=step), None)
    callback.on_train_end(args, TrainerState(), None)


def running(folder: Path) -> None:
    """The calls that train or measure, with one arm or model and with ten."""
    models = [folder / f"model-{seed}" for seed in range(10)]
    for seed, model in enumerate(models):
        save_tiny_model(model, seed)
    commands = {
        "`doctor`, 10 arms": lambda n: ("doctor", study_file(folder, n, 2)),
        "`run`, 10 arms": lambda n: ("run", study_file(folder, n, 2)),
        "`measure`, 10 models": lambda n: ("measure", *models[:n], "--only", "readout", *QUICK),
    }
    for work, words in commands.items():
        growth(work, *(command_cost(*words(n), "--out", folder / f"{words(n)[0]}-{n}")[0] for n in (1, 10)))
    callback_on(models[:1], folder / "warm-up")
    costs = (call_cost(partial(callback_on, models[:n], folder / f"callback-{n}")) for n in (1, 10))
    growth("`DriftCallback`, 10 checkpoints", *costs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--finished", type=Path, help="a folder of the smoke study: nothing is then trained")
    smoke = parser.parse_args().finished
    with TemporaryDirectory() as name:
        folder = Path(name)
        if not smoke:
            running(folder)
            command_cost("run", "smoke", "wandb.mode=disabled", "--out", smoke := folder / "smoke")
        for _, warm_up in calls(folder, smoke, 1, 2):
            with redirect_stdout(sys.stderr):
                warm_up()
        for shape, sizes in {"100 arms": ((10, 10), (100, 10)), "one run": ((1, 100), (1, 1000))}.items():
            for (_, small), (work, large) in zip(
                *(calls(folder, smoke, *size) for size in sizes), strict=True
            ):
                growth(f"{work}, 1,000 checkpoints in {shape}", call_cost(small), call_cost(large))


if __name__ == "__main__":
    main()
