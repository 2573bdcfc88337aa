"""Keeps a stage's history, the state from which it resumes, and the policies that it saves for measurement."""

import json
import math
import pickle
import shutil
import time
from pathlib import Path
from typing import Any

import torch.distributed as dist
from transformers import Trainer, TrainerCallback, TrainerState

from tiltlab.config.stages import Align
from tiltlab.errors import RunError
from tiltlab.lm.sampling import NotFinite
from tiltlab.seals import cut_off, files_in, seal, write_whole
from tiltlab.training.compat import data_only_loading, states_without_frozen_weights
from tiltlab.training.job import Job
from tiltlab.training.saving import export

WHOLE = "WHOLE"
SIZES = "SIZES"
ENDED = "ENDED"
STATE_BYTES = 12  # a trained weight and Adam's two moments
BYTES_A_MINUTE = 150_000_000


class Journal(TrainerCallback):
    """Writes logged metrics to `history`, a line for every `steps_per_line` steps."""

    def __init__(self, history: Path, steps_per_line: int = 1) -> None:
        self.history = history
        self.steps_per_line = steps_per_line

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:  # Lines past the state that we resume from will be logged again.
            self.history.write_text("".join(self._line(logs) for logs in state.log_history))

    def on_log(self, args: Any, state: TrainerState, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if not math.isfinite(logs.get("loss", 0)):
            raise NotFinite("The loss is not finite.")
        if state.is_world_process_zero:
            with self.history.open("a") as file:
                file.write(self._line(logs | {"step": state.global_step}))

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if state.global_step >= state.max_steps:
            control.should_save = False  # There is nothing left to resume.

    def _line(self, logs: dict[str, Any]) -> str:
        if "train_runtime" in logs:
            return ""
        numbers = {key: value for key, value in logs.items() if isinstance(value, int | float)}
        return json.dumps(numbers | {"step": logs["step"] // self.steps_per_line}) + "\n"


def keep_states(trainer: Trainer, job: Job) -> None:
    # First, so that a state is whole before anything else is made from it.
    trainer.callback_handler.callbacks.insert(0, _Keeper(job))


class _Keeper(TrainerCallback):
    def __init__(self, job: Job) -> None:
        self.job = job

    def on_save(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        job, latest = self.job, Path(args.output_dir) / f"checkpoint-{state.global_step}"
        dist.barrier()
        files = [file for file in files_in(latest) if file.name not in (WHOLE, SIZES)]
        older = set(latest.parent.glob("checkpoint-*")) - {latest}
        job.share(files)
        dist.barrier()
        if state.is_world_process_zero:
            seal(latest / SIZES, files)
            job.share([latest / SIZES, job.history])
            job.share([write_whole(latest / WHOLE, _layout(args))])
            for folder in older:
                job.withdraw(folder)
        dist.barrier()
        for folder in older:
            shutil.rmtree(folder, ignore_errors=True)


def train(trainer: Trainer) -> None:
    """From the last whole state, if there is one. No code that it holds is run."""
    states = Path(trainer.args.output_dir)
    whole = [
        marker.parent for marker in states.glob(f"checkpoint-*/{WHOLE}") if not cut_off(marker.parent / SIZES)
    ]
    last = max(whole, key=lambda folder: int(folder.name.split("-")[1]), default=None)
    if last and (saved := (last / WHOLE).read_text()) != _layout(trainer.args):
        raise RunError(f"This stage was interrupted under {saved}. Resume it with those, or delete {states}.")
    trainer.save_model = lambda *_, **__: None  # A state has the weights already, in DeepSpeed's own files.
    try:
        with data_only_loading(), states_without_frozen_weights():
            trainer.train(resume_from_checkpoint=last and str(last))
    except pickle.UnpicklingError as error:
        raise RunError(f"{last} holds more than a training state, and was not loaded. Delete it.") from error


def _layout(args: Any) -> str:
    """What a saved state is sharded by."""
    zero = args.deepspeed["zero_optimization"]["stage"] or "null"
    return (
        f"workers={args.world_size}, zero_stage={zero}, micro_batch_size={args.per_device_train_batch_size}"
    )


def steps_per_update(settings: Align) -> int:
    return settings.minibatches * settings.epochs if settings.online else 1


def schedule(settings: Align) -> dict[str, Any]:
    """The TRL arguments that every method shares."""
    steps = steps_per_update(settings)
    return {
        "max_steps": settings.updates * steps,
        "save_strategy": "no",
        "logging_steps": steps,
        "lr_scheduler_type": "constant",
    }


def keep_checkpoints(trainer: Trainer, job: Job[Align]) -> None:
    trainer.add_callback(Journal(job.history, steps_per_update(job.settings)))
    trainer.add_callback(_Exports(trainer, job))


def minutes_between_states(trained: int) -> int:
    """For a worker's share of the trained parameters. Writing then takes a few hundredths of the time."""
    return min(STATE_BYTES * trained // BYTES_A_MINUTE, 60)


def release(job: Job, last: int) -> None:
    """Hands on the checkpoints that were written up to an update."""
    for update in sorted(update for update in job.exports if update <= last):
        if job.exports.pop(update).exists() and not dist.get_rank():
            job.on_export(update)


def end(job: Job, last: int, error: str = "") -> None:
    """Notes that a stage trains no further, which frees its checkpoints without a state."""
    if not dist.get_rank():
        job.states.mkdir(parents=True, exist_ok=True)
        job.share([job.history])
        job.share([write_whole(job.states / ENDED, json.dumps([last, error]))])
    release(job, last)


class _Exports(TrainerCallback):
    """Saves the policy at each checkpoint, and releases it for measurement once a state or the end is past it.

    On GPUs, training it again after a crash would give other weights than those that were measured.
    """

    def __init__(self, trainer: Trainer, job: Job[Align]) -> None:
        self.trainer, self.job = trainer, job
        self.steps = steps_per_update(job.settings)
        self.saved = time.monotonic()

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self._export(update := state.global_step // self.steps)  # One that a crash cut short.
        release(self.job, update)
        dist.barrier()

    def on_log(self, args: Any, state: TrainerState, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" not in logs:
            return
        self._export(update := state.global_step // self.steps)
        if update == self.job.settings.updates:
            end(self.job, update)
        else:
            control.should_save = self._pauses(update) or self._state_is_due(update)
        dist.barrier()  # The others wait here, and not in one of DeepSpeed's groups, which are less patient.

    def on_save(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        release(self.job, update := state.global_step // self.steps)
        dist.barrier()
        control.should_training_stop = self._pauses(update)
        self.saved = time.monotonic()

    def _export(self, update: int) -> None:
        if folder := self.job.exports.get(update):
            export(self.trainer, self.job, folder)
            if self.trainer.is_world_process_zero():
                self.job.share([*files_in(folder), self.job.history])

    def _pauses(self, update: int) -> bool:
        return update >= (self.job.until or math.inf)

    def _state_is_due(self, update: int) -> bool:
        settings, weights = self.job.settings, self.trainer.model.parameters()
        if settings.save_every:
            return not update % settings.save_every
        if update not in settings.checkpoints:
            return False
        trained = sum(getattr(one, "ds_numel", one.numel()) for one in weights if one.requires_grad)
        due = [time.monotonic() - self.saved >= 60 * minutes_between_states(trained // dist.get_world_size())]
        dist.broadcast_object_list(due)  # Clocks differ.
        return due[0]
