"""Saves a trained model at the cost of what changed: an adapter as an adapter, and frozen tensors once in a study."""

import shutil
from pathlib import Path

from transformers import Trainer

from tiltlab.lm.sampling import NotFinite
from tiltlab.training.compat import gathered
from tiltlab.training.job import Job
from tiltlab.training.saving.adapters import save_adapter
from tiltlab.training.saving.shards import save_in_shards


def export(trainer: Trainer, job: Job, folder: Path) -> None:
    """Without a critic, in a folder that a plain process loads. Every worker must call it."""
    model, lora = trainer.model, job.settings.lora
    weights = gathered(trainer.model_wrapped, frozen=not lora)
    if not trainer.is_world_process_zero():
        return
    shutil.rmtree(folder, ignore_errors=True)
    weights = {name: tensor for name, tensor in weights.items() if not name.startswith("critic.")}
    trained = {
        name: weights[name]
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and name in weights
    }
    for name, tensor in trained.items():
        if not tensor.isfinite().all():
            raise NotFinite(f"The weight {name} is not finite.")
    trainer.processing_class.save_pretrained(folder)
    if lora:
        save_adapter(model, trained, job.model, folder, job.shared)
    elif job.settings.top_layers:
        frozen = {name: weights[name] for name in weights.keys() - trained.keys()}
        save_in_shards(model, trained, frozen, folder, job.shared)
    else:
        model.save_pretrained(folder, state_dict=weights)
