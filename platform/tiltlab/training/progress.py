"""Keeps a stage's history, the state from which it resumes, and the policies that it saves for measurement."""

import json
import math
import pickle
import shutil
from pathlib import Path
from typing import Any

import torch.distributed as dist
from transformers import Trainer, TrainerCallback, TrainerState

from tiltlab.config.stages import Align
from tiltlab.errors import RunError
from tiltlab.lm.sampling import NotFinite
from tiltlab.seals import cut_off, files_in, seal, write_whole
from tiltlab.training.compat import data_only_loading
from tiltlab.training.engine import export
from tiltlab.training.job import Job

WHOLE = "WHOLE"
SIZES = "SIZES"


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
        with data_only_loading():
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
        "save_steps": settings.measure_every * steps,
        "logging_steps": steps,
        "lr_scheduler_type": "constant",
    }


def keep_checkpoints(trainer: Trainer, job: Job[Align]) -> None:
    trainer.add_callback(Journal(job.history, steps_per_update(job.settings)))
    trainer.add_callback(_Exports(trainer, job))


class _Exports(TrainerCallback):
    """Saves the policy only ever from a state that the stage can resume from or end at."""

    def __init__(self, trainer: Trainer, job: Job[Align]) -> None:
        self.trainer = trainer
        self.job = job

    def on_save(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        job, update = self.job, state.global_step // steps_per_update(self.job.settings)
        if update in job.exports:
            export(self.trainer, job.exports.pop(update))
            if state.is_world_process_zero:
                job.on_export(update)
        if job.until and update >= job.until:
            control.should_training_stop = True

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self.on_save(args, state, type(control)())  # An export that a crash cut short.

    on_train_end = on_save
