"""Follows running jobs for `--watch`: takes each checkpoint once it is whole, and remembers it once it is gone."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path

from tiltlab.config.base import locate
from tiltlab.config.loading import Design
from tiltlab.errors import InputError
from tiltlab.lm.identity import MODEL_FILES, TINY, Model, is_endpoint, saved_model
from tiltlab.lm.runs import END, check_whole, checkpoints_in, final_model, find_models
from tiltlab.plan.inputs import Inputs
from tiltlab.plan.lineup import grouped, plan_models
from tiltlab.plan.trials import Plan
from tiltlab.store.folder import Store

SECONDS_BETWEEN_LOOKS = 3.0
SEEN = "watched.json"
type Stamps = frozenset[tuple[str, int, int]]


class Follower:
    """`say` is told what it waits for, and what it has lost."""

    def __init__(self, design: Design, inputs: Inputs, store: Store, say: Callable[[str], None]) -> None:
        self.design, self.inputs, self.say = design, inputs, say
        first, *others = (name for group in grouped(design) for name in group)
        names = [name for name in others if self._may_be_run(name)] if others else [first]
        if not names:
            raise InputError("--watch follows a trainer's folder, as in `tiltlab measure BASE RUN --watch`.")
        self.growing = set(names)
        self._runs: dict[str, dict[str, Model]] = {name: {} for name in names}
        self._fixed = cache(partial(find_models, data_dir=design.data_dir, template=design.config.template))
        self._looked: dict[Path, Stamps] = {}
        self._taken: dict[str, Stamps] = {}
        self._said: set[str] = set()
        for name, models in json.loads(store.read(SEEN) or "{}").items():
            if name in self._runs:
                # One beyond the run's present step is of an earlier job in the same folder.
                latest = max((saved.step for saved in checkpoints_in(self._folder(name))), default=-1)
                earlier = (Model(**fields) for fields in models if (fields["step"] or 0) <= latest)
                self._runs[name] = {one.location: one for one in earlier if not Path(one.location).exists()}
        self._look()
        time.sleep(SECONDS_BETWEEN_LOOKS)
        self._look()
        while not self._find(first):
            self.wait()

    def wait(self) -> None:
        """Until a checkpoint has come, or a run has ended."""
        for name in sorted(self.growing):
            lack = "" if self._folder(name).is_dir() else ", which is not a folder yet"
            self.say(
                f"Waiting for a checkpoint in {name}{lack}. Ctrl-C, or a file {END} there, ends the watch."
            )
        while not self._look():
            time.sleep(SECONDS_BETWEEN_LOOKS)

    def plan(self, store: Store) -> Plan:
        """Without the checkpoints that went before they were measured."""
        plan = plan_models(self.design, self._find, self.inputs, store, self.growing)
        waiting = {task.weights.location for task, _ in plan.unmeasured(store)}
        lost = [
            models.pop(location)
            for models in self._runs.values()
            for location in waiting & models.keys()
            if _stamps(Path(location)) != self._taken.get(location)
        ]
        for model in lost:
            self.say(f"{model.name} was deleted or replaced before it was measured, and is left out.")
        return self.plan(store) if lost else plan

    def remember(self, store: Store) -> None:
        store.write(SEEN, json.dumps({name: list(map(asdict, self._find(name))) for name in self._runs}))

    def _may_be_run(self, name: str) -> bool:
        return self._folder(name).is_dir() or not (name == TINY or is_endpoint(name) or "@" in name)

    def _folder(self, name: str) -> Path:
        return Path(locate(name, self.design.data_dir))

    def _find(self, name: str) -> list[Model]:
        if name not in self._runs:
            return self._fixed(name)
        return sorted(self._runs[name].values(), key=lambda model: model.step or 0)

    def _look(self) -> bool:
        """Whether anything is new."""
        before = dict(self._taken), set(self.growing)
        for name in sorted(self.growing):
            self._look_at(name)
        return before != (self._taken, self.growing)

    def _look_at(self, name: str) -> None:
        run, template = self._folder(name), self.design.config.template
        ended = (run / END).exists()  # Asked first, so that the list below is the whole run.
        saved = checkpoints_in(run)
        still = [self._still(folder) for folder in (*(one.folder for one in saved), run)]
        for one, at_rest in zip(saved, still, strict=False):
            if at_rest:
                self._take(name, one.folder, one.check_whole, lambda one=one: [one.model(name, template)])
        ended = ended or any(one.is_last and str(one.folder) in self._taken for one in saved[-1:])
        if not (ended and all(still)):
            return
        if any(run.glob("*.safetensors")):
            self._take(
                name,
                run,
                partial(check_whole, run),
                lambda: (
                    final_model(name, run, saved[-1], template)
                    if saved
                    else [saved_model(name, run, template=template)]
                ),
            )
        if not self._runs[name]:
            raise InputError(f"The run {name} has ended with no whole checkpoint.")
        self.growing.remove(name)

    def _still(self, folder: Path) -> bool:
        """Whether its files are as they were at the last look."""
        before, self._looked[folder] = self._looked.get(folder), _stamps(folder)
        return before == self._looked[folder]

    def _take(
        self, name: str, folder: Path, check: Callable[[], None], read: Callable[..., list[Model]]
    ) -> None:
        if self._taken.get(str(folder)) == (stamps := self._looked[folder]):
            return
        try:
            check()
            models = read()
        except (OSError, ValueError) as error:
            if (reason := f"{folder} is not whole, and is not read. {error}") not in self._said:
                self._said.add(reason)
                self.say(reason)
            return
        if _stamps(folder) == stamps:
            self._taken[str(folder)] = stamps
            self._runs[name] |= {model.location: model for model in models}


def _stamps(folder: Path) -> Stamps:
    """The name, size and time of each of a model's files. Empty while they are being deleted."""
    with suppress(FileNotFoundError):
        files = {file.name: file.stat() for pattern in MODEL_FILES for file in folder.glob(pattern)}
        return frozenset((name, stat.st_size, stat.st_mtime_ns) for name, stat in files.items())
    return frozenset()
