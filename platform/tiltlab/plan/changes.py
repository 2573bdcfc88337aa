"""When a folder is given another study than it holds, says what changed and keeps the earlier results."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from tiltlab.config.study import Config
from tiltlab.store.folder import Store
from tiltlab.store.manifest import Manifest
from tiltlab.wording import listed

OF_NO_CONSEQUENCE = ("resources", "wandb", "data_dir", "forecast", "until")


def keep_earlier(new: Manifest, store: Store) -> str | None:
    """Call before `new` is written. Gives what to tell the user, if the folder held other results."""
    if not store.manifest_file.exists():
        return None
    old = store.manifest()
    if not (found := changes(old, new, store.local.done)) or not any(
        map(store.local.done, _measurements(old).values())
    ):
        return None
    return f"Changed since the last run: {listed(found)}. The earlier results are in {store.set_aside()}."


def changes(old: Manifest, new: Manifest, done: Callable[[str], bool] = bool) -> list[str]:
    """Empty for the same study, even if its results have added to its plan. Only what is `done` can be lost."""
    before, after = dict(_settings(old)), dict(_settings(new))
    found = [
        f"{key} ({before.get(key, 'unset')} → {after.get(key, 'unset')})"
        for key in before | after
        if before.get(key) != after.get(key)
    ]
    read = {(use.use, use.source): use.fingerprint for use in old.data}
    found = found or [
        f"the {use.use} data in {use.source}"
        for use in new.data
        if read.get((use.use, use.source), use.fingerprint) != use.fingerprint
    ]
    then, now = _measurements(old), _measurements(new)
    if not found and any(now.get(place, key) != key for place, key in then.items()):
        return ["a model's files, a rater, or the way that tiltlab computes a step"]
    gone = [place for place in then.keys() - now.keys() if done(then[place])]
    if not found and new.config.get("models") and gone:
        return [f"the checkpoints ({listed(sorted(name for _, _, name, _ in gone))} no longer among them)"]
    return found


def _measurements(manifest: Manifest) -> dict[tuple[str, int, str, str], str]:
    return {
        (run.arm, run.seed, at.name, instrument): key
        for run in manifest.runs
        for at in (*run.checkpoints, *run.rewards)
        for instrument, key in at.measurements.items()
    }


def _settings(manifest: Manifest) -> Iterator[tuple[str, Any]]:
    config = manifest.config
    with suppress(ValidationError):  # A setting that is newer than the folder had its default.
        config = Config.model_validate(config).model_dump(mode="json")
    yield from _dotted({key: value for key, value in config.items() if key not in OF_NO_CONSEQUENCE})
    yield "resources.precision", config.get("resources", {}).get("precision")
    yield "arms", list(config.get("arms", ()))  # Their order says which is the control.


def _dotted(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value
