"""What the training benchmarks share: hh-rlhf rows, a reward model, and a stage of ours on one worker."""

import os
import random
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from typing import Any

import torch.distributed as dist
from timing import ON_GPU, now
from transformers import AutoModelForSequenceClassification, TrainerCallback, set_seed

from tiltlab.config.base import Source
from tiltlab.config.resources import Resources
from tiltlab.data.training import Kind, read_records
from tiltlab.lm.loading import load_config, load_model, load_renderer
from tiltlab.products import quick_products
from tiltlab.training.encoding import encode
from tiltlab.training.job import Job

Row = dict[str, Any]
STOCK = {"use_cpu": not ON_GPU, "bf16": False, "save_strategy": "no", "logging_steps": 1, "report_to": "none"}


class Clock(TrainerCallback):
    """The time at the start of training, and at the end of each step."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.times.append(now())

    on_train_begin = on_step_end


def typical_batch(
    data: Path, model: str, kind: Kind, size: int, max_length: int, length: Callable[[Row], int]
) -> tuple[list[Row], float]:
    """Of 101 random batches, the one whose padding is the median; and its padded tokens over its real ones."""
    records = read_records(Source.of(data / "hh-rlhf/helpful-base-test.jsonl.gz"), kind)
    rows, rng = encode(load_renderer(model), kind, records, max_length, "hh-rlhf").records, random.Random(0)

    def padding(batch: list[Row]) -> float:
        return size * max(map(length, batch)) / sum(map(length, batch))

    batch = sorted((rng.sample(rows, size) for _ in range(101)), key=padding)[50]
    return batch, padding(batch)


def save_untrained_reward(model: str, folder: str) -> None:
    set_seed(0)
    tokenizer = load_renderer(model).tokenizer
    options = {
        "config": load_config(model, num_labels=1, pad_token_id=tokenizer.eos_token_id),
        "new_head": True,
    }
    load_model(model, AutoModelForSequenceClassification, **options).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def join_alone(folder: str | Path) -> None:
    """Makes this process a group of one worker."""
    from tiltlab.training.compat import join_deepspeed

    os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    dist.init_process_group(
        "nccl" if ON_GPU else "gloo", init_method=f"file://{folder}/group", rank=0, world_size=1
    )
    join_deepspeed(on_gpu=ON_GPU)


@quick_products()
def our_stage(recipe: str, job: dict[str, Any], precision: str = "fp32") -> dict[str, Any]:
    """Under DeepSpeed, as in a study. Gives the clock's `times`, the `history`, and each rollout's `answers`."""
    from tiltlab.training.compat import attention_for_any_shape
    from tiltlab.training.progress import train
    from tiltlab.training.stages import trainer_for

    with TemporaryDirectory() as folder, attention_for_any_shape():
        join_alone(folder)
        files = {"history": Path(folder, "history"), "states": Path(folder, "states")}
        resources = Resources(gpus_per_worker=int(ON_GPU), precision=precision)
        trainer = trainer_for(
            resolve_name(f"tiltlab.training.{recipe}"),
            Job(resources=resources, seed=0, template="auto", **files, **job),
        )
        trainer.add_callback(clock := Clock())
        answers = []
        if sampled := getattr(trainer, "sampled", None):

            def noted(prompts: list[Any]) -> list[Any]:
                samples = sampled(prompts)
                answers.append(dict(zip(prompts, (sample.tokens for sample in samples), strict=True)))
                return samples

            trainer.sampled = noted
        train(trainer)
    return {"times": clock.times, "history": trainer.state.log_history, "answers": answers}
