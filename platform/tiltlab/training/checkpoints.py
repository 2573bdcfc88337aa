"""When an alignment stage saves its policy for measurement, and when it pauses."""

from typing import Any

from transformers import Trainer, TrainerCallback, TrainerState

from tiltlab.config.stages import Align
from tiltlab.training.engine import export
from tiltlab.training.job import Job
from tiltlab.training.progress import Journal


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
