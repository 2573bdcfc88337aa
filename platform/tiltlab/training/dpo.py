"""Direct preference optimisation, on TRL's trainer."""

import random
from typing import Any

from datasets import Dataset
from trl import DPOConfig, DPOTrainer

from tiltlab.config.stages import Align
from tiltlab.feedback.samples import draw_prompts
from tiltlab.lm.loading import load_renderer
from tiltlab.training.compat import Tokenized, unpad
from tiltlab.training.engine import OFFLINE_OPTIONS, arguments, load_for_training, load_policy
from tiltlab.training.job import Job, Needs, Recipe
from tiltlab.training.progress import keep_checkpoints, schedule


class _Trainer(Tokenized, DPOTrainer):
    pass


def draw_pairs(rankings: list[dict[str, Any]], number: int, seed: int) -> list[dict[str, list[int]]]:
    """One random pair each time a prompt comes up, so that all the pairs of a ranking weigh as one."""
    rng, pairs = random.Random(seed), []
    for row in draw_prompts(rankings, number, seed):
        chosen, rejected = (row["answers"][index] for index in rng.choice(row["pairs"]))
        pairs.append({"prompt_ids": row["prompt"], "chosen_ids": chosen, "rejected_ids": rejected})
    return pairs


def dpo_trainer(job: Job[Align]) -> DPOTrainer:
    settings = job.settings
    args = arguments(DPOConfig, job, **schedule(settings), beta=settings.kl_coef, max_length=None)
    policy = load_for_training(job, job.model)
    reference = load_policy(job, job.frozen["reference"]).requires_grad_(False)
    trainer = _Trainer(
        model=policy,
        ref_model=reference,
        args=args,
        train_dataset=Dataset.from_list(
            draw_pairs(job.rows, settings.updates * settings.batch_size, job.seed)
        ),
        processing_class=load_renderer(job.model, job.template).tokenizer,
    )
    unpad(policy)
    unpad(reference)
    keep_checkpoints(trainer, job)
    return trainer


DPO = Recipe(
    dpo_trainer,
    DPOConfig,
    {
        **OFFLINE_OPTIONS,
        **dict.fromkeys(("loss_type", "loss_weights", "ld_alpha", "f_divergence_type", "use_weighting")),
        **dict.fromkeys(("router_aux_loss_coef", "sync_ref_model")),
        **dict.fromkeys(("ref_model_mixup_alpha", "ref_model_sync_steps"), Needs("sync_ref_model", (True,))),
        "f_alpha_divergence_coef": Needs("f_divergence_type", ("alpha_divergence",)),
        "label_smoothing": Needs("loss_type", ("aot", "aot_unpaired", "exo_pair", "robust", "udpo")),
        "discopop_tau": Needs("loss_type", ("discopop",)),
    },
)
