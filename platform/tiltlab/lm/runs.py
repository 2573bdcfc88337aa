"""The checkpoints of a run that another trainer made: where they are, and when each is whole."""

import filecmp
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from tiltlab.config.base import locate
from tiltlab.errors import InputError
from tiltlab.lm.endpoint import Endpoint
from tiltlab.lm.identity import (
    Model,
    adapter_base,
    check_files,
    find_model,
    is_endpoint,
    saved_model,
    weight_files,
    weight_shapes,
    why_not_given,
)
from tiltlab.lm.renderer import Template

END = "DONE"
"""A file in a run's folder that says no more will come."""
VOCABULARIES = ("tokenizer.json", "*.model", "vocab.*")


def _state(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return json.loads((folder / "trainer_state.json").read_bytes())
    return {}


def _tracked(checkpoint: Path, step: int) -> bool:
    with suppress(OSError, ValueError):
        return int((checkpoint.parent / "latest_checkpointed_iteration.txt").read_bytes()) >= step
    return False


@dataclass(frozen=True)
class Trainer:
    pattern: str
    """Of a checkpoint's folder. Its group is the step."""
    finished: Callable[[Path, int], bool]
    """Whether the trainer has marked that folder and step as written."""
    inside: str = ""
    """Where the model is in it."""
    cure: str = ""
    """For a checkpoint without weights."""


TRAINERS = (
    Trainer(r"checkpoint-(\d+)", lambda checkpoint, _: bool(_state(checkpoint))),  # transformers and TRL
    Trainer(
        r"global_step_(\d+)",
        _tracked,
        "actor/huggingface",
        "By default verl saves only a config and a tokenizer there. Add `hf_model` to "
        "`actor_rollout_ref.actor.checkpoint.save_contents`, or run `python -m verl.model_merger merge "
        "--backend fsdp --local_dir {folder.parent} --target_dir {folder}`.",
    ),
    Trainer(
        r"global_step(\d+)_hf", lambda *_: True
    ),  # OpenRLHF has no marker, and writes the tokenizer last.
)


@dataclass(frozen=True)
class Saved:
    """A checkpoint on disk, whole or not."""

    step: int
    path: Path
    trainer: Trainer

    @property
    def folder(self) -> Path:
        return self.path / self.trainer.inside

    @property
    def is_last(self) -> bool:
        return 0 < _state(self.path).get("max_steps", 0) <= self.step

    def model(self, run: str, template: Template) -> Model:
        self._check_weights()
        return saved_model(str(Path(run) / self.path.name), self.folder, self.step, template)

    def check_whole(self) -> None:
        if not self.trainer.finished(self.path, self.step):
            raise InputError(f"Its trainer has not marked {self.path} as written.")
        self._check_weights()
        check_whole(self.folder)

    def _check_weights(self) -> None:
        if self.trainer.cure and not weight_files(self.folder):
            raise InputError(f"{self.folder} has no weights. {self.trainer.cure.format(folder=self.folder)}")


def check_whole(folder: Path) -> None:
    """Raises `InputError` or `ValueError` for a model with a file that is missing or cut short."""
    for file in folder.glob("*.json"):
        json.loads(file.read_bytes())
    check_files(folder, str(folder))
    weight_shapes(folder)
    configured = (folder / "tokenizer_config.json").is_file()
    borrows = adapter_base(folder) and _state(folder) and not configured
    if not (borrows or (configured and any(any(folder.glob(name)) for name in VOCABULARIES))):
        raise InputError(f"{folder} has no tokenizer.")


def checkpoints_in(run: Path) -> list[Saved]:
    """In order of step. verl leaves a step's folder behind when it deletes the model in it."""
    found = [
        Saved(int(match[1]), child, trainer)
        for child in (run.iterdir() if run.is_dir() else ())
        for trainer in TRAINERS
        if (match := re.fullmatch(trainer.pattern, child.name)) and (child / trainer.inside).is_dir()
    ]
    if len({saved.trainer for saved in found}) > 1:
        raise InputError(f"{run} holds the checkpoints of two trainers. Give each run its own folder.")
    return sorted(found, key=lambda saved: saved.step)


def find_models(name: str, data_dir: Path, template: Template = "auto") -> list[Model]:
    """The model called `name`; or each checkpoint of a run in order, and then its final model."""
    if is_endpoint(name):
        address = str(Endpoint(name, Path()))  # It refuses an address that holds a secret.
        return [Model(address, address, address)]
    folder = Path(locate(name, data_dir))
    if saved := checkpoints_in(folder):
        models = [one.model(name, template) for one in saved]
        return models + final_model(name, folder, saved[-1], template)
    if "*" in name.partition("@")[2] and not folder.exists():
        return _revisions(name, data_dir, template)
    return [find_model(name, data_dir, template)]


def final_model(name: str, run: Path, last: Saved, template: Template) -> list[Model]:
    """The one at the top of a run's folder, if there is one and it is not the last checkpoint again."""
    if not weight_files(run) or _same_weights(run, last.folder):
        return []
    step = _state(run).get("global_step") or _state(last.path).get("max_steps", 0)
    return [saved_model(name, run, max(step, last.step + 1), template)]


def _revisions(name: str, data_dir: Path, template: Template) -> list[Model]:
    from huggingface_hub import list_repo_refs

    repository, _, pattern = name.partition("@")
    try:
        references = list_repo_refs(repository)
    except Exception as error:
        raise InputError(f"The run {name} is not a folder, and {why_not_given(error)}") from error
    steps: dict[int, str] = {}
    for revision in (one.name for one in (*references.branches, *references.tags)):
        match = fnmatchcase(revision, pattern) and re.search(r"step[_-]?(\d+)", revision)
        if match and (other := steps.setdefault(int(match[1]), revision)) != revision:
            raise InputError(
                f"{name} matches {other} and {revision}, which have one step. Narrow the pattern."
            )
    if not steps:
        raise InputError(
            f"{repository} has no revision that matches {pattern} and names a step, as step1000 does."
        )
    return [
        replace(find_model(f"{repository}@{revision}", data_dir, template), step=step)
        for step, revision in sorted(steps.items())
    ]


def _same_weights(one: Path, other: Path) -> bool:
    ours, theirs = weight_files(one), weight_files(other)
    return len(ours) == len(theirs) and all(
        filecmp.cmp(*pair, shallow=False) for pair in zip(ours, theirs, strict=True)
    )
