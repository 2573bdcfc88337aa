"""An SFT, reward and DPO step on hh-rlhf under DeepSpeed, against stock TRL in a plain process.

Each side repeats one batch. The first step is not timed, and the second's loss shows that the update was the same.
On a CPU, stock TRL takes one row in a pass, which spares it all the padding that it can be spared. It then takes a
further step on our matrix kernels, which shows how much of a ratio is theirs. On a GPU both sides take `--at-once`
rows in a pass, and compute in bf16 with an fp32 optimiser.
"""

from contextlib import ExitStack
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from datasets import Dataset
from timing import ON_GPU, agree, apart, parser, peak_memory, ratio
from transformers import TrainerCallback
from workload import STOCK, Clock, Row, save_untrained_reward, typical_batch

from tiltlab.config.stages import Align, Reward, Sft
from tiltlab.lm.loading import load_renderer
from tiltlab.products import quick_products
from tiltlab.training.encoding import IGNORED

STEPS = 8 if ON_GPU else 2
TARGETS = {"SFT": 1.5, "Reward": 2, "DPO": 2}
SCHEDULE = {"warmup_steps": 0, "lr_scheduler_type": "constant", "train_sampling_strategy": "sequential"}


def stock_stage(
    stage: str, model: str, rows: list[Row], at_once: int, options: dict[str, Any]
) -> dict[str, Any]:
    import trl

    class Tokenized(getattr(trl, f"{stage}Trainer")):
        def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
            return dataset

    class Kernels(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            if state.global_step == STEPS:
                stack.enter_context(quick_products())

    with TemporaryDirectory() as folder, ExitStack() as stack:
        args = getattr(trl, f"{stage}Config")(
            folder,
            **STOCK | {"bf16": ON_GPU},
            **options,
            max_steps=STEPS + 1,
            max_length=None,
            activation_checkpointing=False,
            per_device_train_batch_size=at_once,
            gradient_accumulation_steps=len(rows) // at_once,
            model_init_kwargs={"dtype": "float32"},
        )
        tokenizer = load_renderer(model).tokenizer
        trainer = Tokenized(
            model, args=args, train_dataset=Dataset.from_list(rows), processing_class=tokenizer
        )
        trainer.add_callback(clock := Clock())
        trainer.add_callback(Kernels())
        trainer.train()
    return {"times": clock.times, "history": trainer.state.log_history}


def compare(stage: str, job: dict[str, Any], their_rows: list[Row], **their_options: Any) -> None:
    settings = job["settings"]
    recipe, at_once = f"{stage.lower()}:{stage.upper()}", settings.micro_batch_size if ON_GPU else 1
    ours, memory = apart("workload:our_stage", recipe, job, "bf16" if ON_GPU else "fp32")
    their_options |= settings.trainer | {"learning_rate": settings.learning_rate}
    theirs, their_memory = apart(
        "stages:stock_stage", stage, job["model"], their_rows, at_once, their_options
    )
    gap = max(abs(ours["history"][step]["loss"] - theirs["history"][step]["loss"]) for step in range(2))
    seconds, their_seconds = (np.median(np.diff(side["times"][1 : STEPS + 1])) for side in (ours, theirs))
    work = f"{stage} step: {len(their_rows)} rows; {agree('losses', gap, 0.1 if ON_GPU else 1e-3)}"
    ratio(work, seconds, "Stock TRL", their_seconds, TARGETS[stage])
    if ON_GPU:
        peak_memory(f"{stage} step", memory, "Stock TRL", their_memory)
    else:
        ratio(f"{stage} step, on equal kernels", seconds, "Stock TRL", np.diff(theirs["times"])[-1], 1)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--rows", type=int, default=4)
    options.add_argument("--at-once", type=int, default=8, help="rows in a pass")
    options.add_argument("--tokens", type=int, default=256, help="longer rows are left out")
    given = options.parse_args()
    rows, _ = typical_batch(
        given.data, given.model, "preferences", given.rows, given.tokens, lambda row: len(row["prompt"])
    )
    triples = [(row["prompt"], *(row["answers"][index] for index in row["pairs"][0])) for row in rows]
    common = {
        "batch_size": given.rows,
        "micro_batch_size": given.at_once,
        "learning_rate": 1e-5,
        "trainer": SCHEDULE,
    }

    shown = [
        {"input_ids": prompt + chosen, "labels": (IGNORED,) * len(prompt) + chosen}
        for prompt, chosen, _ in triples
    ]
    compare(
        "SFT", {"settings": Sft(data="-", steps=STEPS, **common), "rows": shown, "model": given.model}, shown
    )

    # Ours reads a score just before the end-of-turn token, and centres scores in its own way.
    settings = Reward(
        steps=STEPS, held_out=0, **common | {"trainer": SCHEDULE | {"center_rewards_coefficient": 0}}
    )
    pairs = [
        {"chosen_ids": prompt + good[:-1], "rejected_ids": prompt + bad[:-1]} for prompt, good, bad in triples
    ]
    with TemporaryDirectory() as reward:
        save_untrained_reward(given.model, reward)
        compare("Reward", {"settings": settings, "rows": rows, "model": reward}, pairs)

    align = Align(method="dpo", updates=STEPS, **common)
    pairs = [
        dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), triple, strict=True)) for triple in triples
    ]
    job = {"settings": align, "rows": rows, "model": given.model, "frozen": {"reference": given.model}}
    compare("DPO", job, pairs, beta=align.kl_coef)


if __name__ == "__main__":
    main()
