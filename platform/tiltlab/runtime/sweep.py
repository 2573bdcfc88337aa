"""Runs a plan under Ray Tune, as a trial for each arm and seed."""

import shutil
import time
import traceback
from collections.abc import Callable
from typing import Any

import ray
from ray import tune
from ray.tune.logger import JsonLoggerCallback

from tiltlab.errors import RunError, cause_of
from tiltlab.plan.trials import Plan, Trial
from tiltlab.runtime.cluster import NODE, Fit, node_resources
from tiltlab.runtime.compat import leaving_no_reservations
from tiltlab.runtime.dispatcher import Dispatcher
from tiltlab.runtime.watch import Watch
from tiltlab.steps.measuring import MeasurementTask
from tiltlab.store.folder import Store

POLL_SECONDS = 0.2
SECONDS_TO_LEAVE = 10


@leaving_no_reservations()
def sweep(plan: Plan, store: Store, fit: Fit, check_lock: Callable[[], None]) -> None:
    """A failure is recorded at its step, and the other trials go on."""
    watch = Watch(store, fit, node_resources)
    # All that steers stays beside the command, so that any other node can be lost.
    here = {NODE: ray.get_runtime_context().get_node_id()}
    steering = ray.remote(num_cpus=0, max_concurrency=100_000, label_selector=here)
    dispatcher = steering(Dispatcher).remote(
        store, fit, not all(store.local.done(step.goal) for step in plan.steps)
    )
    # Neighbours differ in their seed, so that trials which start together do not wait for one SFT model.
    trials = [trial for trial in plan.trials if not trial.settled(store.local)]
    references = [ray.put(trial) for trial in trials]
    shutil.rmtree(store.root / "ray", ignore_errors=True)

    def trainable(config: dict[str, Any]) -> None:
        try:
            _run_trial(ray.get(references[config["trial"]]), store, dispatcher)
        except Exception as error:
            traceback.print_exc()
            cause = cause_of(error)
        else:
            return
        raise RunError(cause)  # Tune saves an error in the study as it is, with all that led to it.

    class Oversight(tune.Callback):
        def __reduce__(self) -> tuple[Any, ...]:
            return tune.Callback, ()  # Tune saves its callbacks for a restore that we never ask for.

        def on_step_begin(self, iteration: int, trials: Any, **_: Any) -> None:
            check_lock()
            watch.look()

    try:
        results = tune.Tuner(
            # A trial only steers. If it held a CPU, its own workers could wait for that CPU for ever.
            tune.with_resources(
                trainable, tune.PlacementGroupFactory([{"memory": 1}], bundle_label_selector=[here])
            ),
            param_space={"trial": tune.grid_search(list(range(len(trials))))},
            # One more than fit, so that the next trains while the last one's checkpoints are measured.
            tune_config=tune.TuneConfig(max_concurrent_trials=fit.at_once + 1, reuse_actors=True),
            run_config=tune.RunConfig(
                name="tune",
                storage_path=str(store.root / "ray"),
                verbose=0,
                callbacks=[Oversight(), JsonLoggerCallback()],
            ),
        ).fit()
        ray.wait([dispatcher.dismiss.remote()], timeout=SECONDS_TO_LEAVE)
    finally:
        ray.kill(dispatcher)
    for result in results:
        if result.error and result.config and not (trial := trials[result.config["trial"]]).settled(store):
            left = [step.key for step in trial.steps if not store.done(step.goal)]
            for key in left[:1] or [key for key in trial.keys if not store.done(key)]:
                store.fail(key, cause_of(result.error))


def _run_trial(trial: Trial, store: Store, dispatcher: Any) -> None:
    """While it trains, each checkpoint goes to be measured as it lands, and its readings to Tune."""
    waiting, measuring = list(trial.tasks), dict[Any, MeasurementTask]()
    training = dispatcher.run.remote(trial.steps)
    while True:
        trained = ray.wait([training], timeout=0)[0]
        while waiting and (not waiting[0].weights.step or store.done(waiting[0].weights.step)):
            task = waiting.pop(0)
            measuring[dispatcher.measure.remote(task)] = task
        if trained and not measuring:
            return ray.get(training)
        time.sleep(POLL_SECONDS)
        for finished in ray.wait(list(measuring), timeout=0)[0]:
            ray.get(finished)
            tune.report(_headlines(measuring.pop(finished), store))


def _headlines(task: MeasurementTask, store: Store) -> dict[str, Any]:
    """An invalid reading is not reported, so no search can select on it."""
    metrics = {"checkpoint": task.checkpoint.name, "step": task.checkpoint.step}
    for step in task.steps:
        if store.done(step.key):
            readings = store.tables(step.key)["readings"]
            rows = readings[
                readings.valid & (readings["slice"] == "") & readings.metric.isin(step.instrument.metrics)
            ]
            metrics |= rows.groupby("metric").value.mean().to_dict()
    return metrics
