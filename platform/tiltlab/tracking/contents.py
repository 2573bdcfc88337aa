"""Which files of a study folder are its results, and a cheap way to see that they have changed."""

import hashlib

from tiltlab.store.folder import Store
from tiltlab.store.manifest import Run

WITHHELD = "The cause is kept in the study's folder."
"""In place of why a step failed: an error may quote a training row."""


def digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()


def step_keys(run: Run) -> list[str]:
    measured = [key for at in run.measured for key in at.measurements.values()]
    return [*(stage.key for stage in run.stages), *measured]


def is_complete(store: Store, run: Run) -> bool:
    return all(map(store.done, step_keys(run)))


def run_progress(store: Store, run: Run) -> str:
    histories = [store.history_file(stage.key) for stage in run.stages]
    sizes = [file.exists() and file.stat().st_size for file in histories]
    return digest((run, sizes, list(map(store.done, step_keys(run)))))


def progress(store: Store) -> str:
    manifest = store.manifest()
    return digest((manifest.name, [run_progress(store, run) for run in manifest.runs]))
