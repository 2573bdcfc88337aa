"""Runs a plan under Ray Tune, as a trial for each arm and seed."""

import shutil
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from typing import Any

import ray
from ray import tune
from ray.tune.logger import JsonLoggerCallback

from tiltlab.config.resources import Resources
from tiltlab.errors import RunError, cause_of
from tiltlab.plan.trials import Plan, Trial
from tiltlab.runtime.cluster import NODE, node_resources
from tiltlab.runtime.dispatcher import Dispatcher
from tiltlab.runtime.preflight import Fit
from tiltlab.runtime.watch import Watch
from tiltlab.steps.base import Step
from tiltlab.steps.measuring import MeasurementTask
from tiltlab.store.folder import Store

POLL_SECONDS = 0.2


def sweep(plan: Plan, store: Store, fit: Fit, check_lock: Callable[[], None]) -> None:
    """A failure is recorded at its step, and the other trials go on."""
    resources, watch = fit.resources, Watch(store, fit.resources, node_resources)
    # All that steers stays beside the command, so that any other node can be lost.
    here = {NODE: ray.get_runtime_context().get_node_id()}
    steering = ray.remote(num_cpus=0, max_concurrency=100_000, label_selector=here)
    dispatcher = steering(Dispatcher).remote(store, resources)
    # Neighbours differ in their seed, so that trials which start together do not wait for one SFT model.
    trials = [trial for trial in plan.trials if not trial.settled(store.local)]
    references = [ray.put(trial) for trial in trials]
    shutil.rmtree(store.root / "ray", ignore_errors=True)

    def trainable(config: dict[str, Any]) -> None:
        try:
            _run_trial(ray.get(references[config["trial"]]), store, resources, dispatcher)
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

        def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
            dispatcher.release.remote(trial.trial_id)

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
    finally:
        ray.kill(dispatcher)
    for result in results:
        if result.error and result.config and not (trial := trials[result.config["trial"]]).settled(store):
            left = [step.key for step in trial.steps if not store.done(step.goal)]
            for key in left[:1] or [key for key in trial.keys if not store.done(key)]:
                store.fail(key, cause_of(result.error))


def _run_trial(trial: Trial, store: Store, resources: Resources, dispatcher: Any) -> None:
    """Trains in a thread. Meanwhile each checkpoint goes to be measured as it lands, and its readings to Tune."""
    waiting, measuring = list(trial.tasks), dict[Any, MeasurementTask]()
    with ThreadPoolExecutor(1) as thread:
        training = thread.submit(
            _run_steps, trial.steps, store, resources, dispatcher, tune.get_context().get_trial_id()
        )
        while True:
            trained = training.done()
            while waiting and (not waiting[0].weights.step or store.done(waiting[0].weights.step)):
                task = waiting.pop(0)
                measuring[dispatcher.measure.remote(task)] = task
            if trained and not measuring:
                return training.result()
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


def _run_steps(steps: list[Step], store: Store, resources: Resources, dispatcher: Any, trial: str) -> None:
    def claim(step: Step) -> bool:
        return ray.get(dispatcher.claim.remote(step.key, trial))

    while pending := [step for step in steps if not store.done(step.goal)]:
        step = pending[0]
        if cause := store.failure(step.key):
            raise RunError(cause)
        if not claim(step):
            time.sleep(POLL_SECONDS)
            continue
        try:
            if step.on_workers:
                from tiltlab.runtime.train import train

                train(
                    list(takewhile(lambda step: step.on_workers and claim(step), pending)), store, resources
                )
            else:
                ray.get(dispatcher.run.remote(step))
        except Exception as error:
            failed = next((step for step in pending if not store.done(step.goal)), step)
            if not store.failure(failed.key):
                store.fail(failed.key, cause_of(error))
            raise
        finally:
            ray.get(dispatcher.release.remote(trial))
