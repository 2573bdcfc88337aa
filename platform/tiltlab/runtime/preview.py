"""What `--dry-run` and `tiltlab doctor` print."""

from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from rich.filesize import decimal
from rich.table import Table

from tiltlab.config.study import Config
from tiltlab.errors import InputError
from tiltlab.lm.identity import is_endpoint
from tiltlab.plan.estimates import CORE_FLOPS, GPU_FLOPS, estimate, seconds
from tiltlab.plan.inputs import Inputs
from tiltlab.plan.prepare import PACKAGES, check_steps
from tiltlab.plan.progress import Work, list_work
from tiltlab.plan.showing import account, encoded, item_example, records_of
from tiltlab.plan.trials import TINY_KEY, Plan
from tiltlab.runtime.cluster import connected
from tiltlab.runtime.preflight import check_cluster, check_storage, storage_problem
from tiltlab.runtime.terminal import duration, logged
from tiltlab.steps.training import Training
from tiltlab.store.folder import Store, tokens_in
from tiltlab.wording import counted, listed


def dry_run(inputs: Inputs, plan: Plan, config: Config, store: Store) -> Iterator[str | Table]:
    """Refuses what the run would refuse before it trains, and writes nothing to the study."""
    store.check_ours()
    check_steps(plan, store.intact)
    counts = {}
    for rows in plan.rows:
        read, example = encoded(rows, tiny=rows.model.location == str(store.weights(TINY_KEY)))
        counts[rows.key] = len(read.records), tokens_in(read.records)
        yield f"{', '.join(rows.source.path)}, as {rows.kind}: " + "\n".join(account(read, example)) + "\n"
    for name, items in inputs.items.items():
        read = records_of(items.table)
        yield f"Items of {name}: " + "\n".join(account(read, item_example(read))) + "\n"
    yield _steps_table(plan, store)
    yield f"Steps that are cached, or shared with a line above, are not listed. Folder: {store}"
    work = list_work(plan, counts)
    yield from _stages(plan, work)
    core, gpu = (duration(seconds(work, plan, store.intact, flops)) for flops in (CORE_FLOPS, GPU_FLOPS))
    remote = " An endpoint's replies come on top." * any(is_endpoint(part.model) for part in work)
    yield (
        f"Time: roughly {core} on one CPU core, or {gpu} on one GPU. "
        f"That is from counts of tokens and parameters, and can be off by five times either way.{remote}"
    )
    yield from estimates(plan, config, store)
    check_storage(plan, config, store)  # Last, because the lines above show what is needed.


def _stages(plan: Plan, work: list[Work]) -> Iterator[str]:
    """A line for each stage that trains. Arms that agree in it share the line."""
    by_key, lines = {part.key: part for part in work}, dict[str, list[str]]()
    for trial in plan.arms:
        for step in (step for step in trial.steps if isinstance(step, Training)):
            part = by_key[step.key]
            size = f"{counted(part.rows, 'row')}, {counted(part.steps, 'step')}, batches of {step.settings.batch_size}"
            lines.setdefault(f"{part.label}: {size}, {step.learning_rate}", []).append(trial.run.arm)
    every = {trial.run.arm for trial in plan.arms}
    for line, arms in lines.items():
        yield f"{line}." if set(arms) == every else f"{line}, in {listed(arms, most=3)}."


def _steps_table(plan: Plan, store: Store) -> Table:
    table = Table("Arm", "Seed", "To train", "Checkpoints to measure", "Cached", box=None)
    cached = set(filter(store.intact.done, plan.keys))
    seen = set(cached)
    for trial in plan.trials:
        steps = [step.kind for step in trial.steps if step.goal not in seen]
        tasks = [task for task in trial.tasks if any(step.key not in seen for step in task.steps)]
        done = f"{len(cached.intersection(trial.keys))}/{len(trial.keys)}"
        table.add_row(
            trial.run.arm, str(trial.run.seed), ", ".join(steps) or "nothing", str(len(tasks)), done
        )
        seen.update(trial.keys)
    return table


def estimates(plan: Plan, config: Config, store: Store) -> Iterator[str]:
    need = estimate(plan, config, store.local)
    host = f" and {_size(need.offloaded)} offloaded" if need.offloaded else ""
    free = "" if store.remote else f" {_size(store.free_bytes)} is free."
    yield (
        f"Memory, before activations: {_size(need.worker)}{host} for a training worker, "
        f"{_size(need.measurement)} for a measurement."
    )
    yield f"Disk: {_size(need.weights)} of weights, and up to {_size(need.states)} for each trial under way.{free}"
    if config.search or any(step.until for step in plan.steps):
        yield "That covers the work planned so far. Its results decide what follows."


def examine(plan: Plan, config: Config, store: Store) -> Iterator[str]:
    """A line for each check that passes. One that fails raises `InputError`."""
    yield "Versions: " + ", ".join(f"{package} {version(package)}" for package in PACKAGES)
    yield "Inputs: the settings, data and models can be used."
    store.check_ours()
    if problem := storage_problem(store):
        raise InputError(f"This machine {problem}")
    check_storage(plan, config, store)
    yield f"Storage: {store} can be written."
    yield from estimates(plan, config, store)
    with TemporaryDirectory() as folder, logged(Path(folder) / "log"), connected(config.resources.address):
        fit = check_cluster(plan, config, store)
    cpus, gpus, memory = (sum(node.get(kind, 0) for node in fit.nodes) for kind in ("CPU", "GPU", "memory"))
    yield f"Cluster: {len(fit.nodes)} node(s) with {cpus:g} CPU, {gpus:g} GPU and {_size(memory)} of memory."
    resources = fit.resources
    yield (
        f"Fit: {fit.at_once} trial(s) at once, each on {resources.workers} worker(s) of "
        f"{resources.cpus_per_worker:g} CPU and {resources.gpus_per_worker} GPU."
    )


def _size(count: float) -> str:
    return decimal(int(count))
