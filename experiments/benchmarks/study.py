"""The default study's time and memory, and then what an added arm costs beyond its own training and measurement."""

import argparse
import os
import shutil
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from processes import command_cost
from timing import apart, row, timed

ONE_THREAD = ["resources.cpus_per_worker=1", "wandb.mode=disabled"]
ARMS = ["arms.added={feedback.rater.optimism: 10}", "arms.further={feedback.rater.optimism: 15}"]


def own_seconds(study: str, folder: Path, overrides: list[str]) -> float:
    """Of the steps and measurements that the folder lacks, in one process that has imported all that they need."""
    from workload import join_alone

    import tiltlab.instruments.readout.ladder
    import tiltlab.instruments.truth.survey
    import tiltlab.training.ppo
    import tiltlab.training.reward
    import tiltlab.training.stages  # noqa: F401
    from tiltlab.api import lay_out
    from tiltlab.config.loading import load_design
    from tiltlab.runtime import tasks

    design = load_design(study, overrides)
    _, plan, store = lay_out(design, folder)
    resources = design.config.resources.model_copy(update={"gpus_per_worker": 0})
    missing = [task for task in plan.tasks if not all(store.done(step.key) for step in task.steps)]
    join_alone(folder)

    def work() -> None:
        for step in plan.steps:
            tasks.train(step, store, resources)
        for task in missing:
            tasks.measure(task, store, resources)

    seconds, _ = timed(work)
    assert all(map(store.done, plan.keys))
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--study", default="quickstart")
    parser.add_argument("--finished", type=Path, help="a folder of that study, in place of running it")
    parser.add_argument("overrides", nargs="*", help="key=value")
    given = parser.parse_args()
    one, two = ([*given.overrides, *ONE_THREAD, *ARMS[:arms]] for arms in (1, 2))
    with TemporaryDirectory() as scratch:
        finished = given.finished or Path(scratch, "default")
        if not given.finished:
            cost, wall = command_cost(
                "run", given.study, "--out", finished, *given.overrides, "wandb.mode=offline"
            )
            work, result = (
                f"`{given.study}` on {os.cpu_count()} cores, in wall time",
                f"{wall / 60:.1f} min",
            )
            row(
                work,
                f"{result}, {cost.gigabytes:.1f} GB",
                "",
                "",
                "10 min and 8 GB",
                wall <= 600 and cost.gigabytes <= 8,
            )
        copies = (shutil.copytree(finished, Path(scratch, str(number)), symlinks=True) for number in count())
        first, both = (
            command_cost("run", given.study, "--out", next(copies), *added)[0].seconds for added in (one, two)
        )
        own, _ = apart("study:own_seconds", given.study, next(copies), one)
    for work, seconds in {
        f"A command that adds an arm to `{given.study}`, with its start-up and report": first,
        "A further arm in that command": both - first,
    }.items():
        cells = f"{seconds:.0f} s", f"Its own work, {own:.0f} s", f"{seconds / own - 1:+.0%}"
        row(work, *cells, "Under 10%", seconds < 1.1 * own)


if __name__ == "__main__":
    main()
