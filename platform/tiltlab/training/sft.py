"""Supervised fine-tuning on TRL's trainer, with loss on the answers only."""

from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from tiltlab.config.stages import Sft
from tiltlab.lm.loading import load_renderer
from tiltlab.training.compat import unpad
from tiltlab.training.engine import SUPERVISED_OPTIONS, arguments, load_for_training
from tiltlab.training.job import Job, Needs, Recipe
from tiltlab.training.progress import Journal


def sft_trainer(job: Job[Sft]) -> SFTTrainer:
    settings = job.settings
    steps = settings.total_steps(len(job.rows))
    args = arguments(
        SFTConfig, job, max_steps=steps, save_steps=settings.save_every, warmup_steps=0.05, max_length=None
    )
    trainer = SFTTrainer(
        model=load_for_training(job, job.model),
        args=args,
        train_dataset=Dataset.from_list(job.rows),
        processing_class=load_renderer(job.model, job.template).tokenizer,
        callbacks=[Journal(job.history)],
    )
    if not args.neftune_noise_alpha:  # Its noise is scaled by the width of a row.
        unpad(trainer.model)
    return trainer


SFT = Recipe(
    sft_trainer,
    SFTConfig,
    {
        **SUPERVISED_OPTIONS,
        **dict.fromkeys(("loss_type", "neftune_noise_alpha", "router_aux_loss_coef")),
        "label_smoothing_factor": Needs("loss_type", (None, "nll")),
    },
)
