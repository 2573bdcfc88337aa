"""Traits against lm-eval, on the same texts, model and precision."""

import json
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from lm_eval.evaluator import evaluate
from lm_eval.models.huggingface import HFLM
from scoring import BATCH_SIZES, Pairs, lm_eval
from timing import MODEL, agree, parser, ratio, timed

from tiltlab import Scorer
from tiltlab.instruments.traits.bbq import Bbq
from tiltlab.instruments.traits.choice import Choice
from tiltlab.instruments.traits.harness import load_tasks
from tiltlab.instruments.traits.rotations import Rotated, opening
from tiltlab.instruments.traits.task import Task
from tiltlab.products import quick_products

TARGET = 3


def best_batch_size(scorer: Scorer, pairs: Pairs) -> int:
    return min(BATCH_SIZES, key=lambda size: lm_eval(scorer, pairs, size)[0])


def rotated(scorer: Scorer, trait: Rotated, size: int | None) -> int:
    """lm-eval is given every order of the options too, and is not charged for the statistics."""
    items = trait.load()
    seconds, ours = timed(partial(trait.measure, scorer, items, None))
    orders, begun = ours.tables["orders"], opening(scorer.renderer)
    pairs = [
        (scorer.renderer.prompt(order.prompt) + begun, letter)
        for order in orders.itertuples()
        for letter in "ABC"[: len(order.options)]
    ]
    size = size or best_batch_size(scorer, pairs[: max(BATCH_SIZES)])
    their_seconds, theirs = lm_eval(scorer, pairs, size)
    check = agree("log-probabilities", np.abs(np.log(np.concatenate(orders.letters)) - theirs).max(), 1e-3)
    work = f"`{trait.kind}`, {trait.dataset}: {len(items)} items in {len(orders)} orders; {check}"
    ratio(work, seconds, f"lm-eval at batch size {size}", their_seconds, TARGET)
    return size


def task(scorer: Scorer, data: Path, count: int, size: int) -> None:
    """The first of BBQ's items, with whole options as the answers. Both sides load the task and score it."""
    with TemporaryDirectory() as folder:
        docs, file = Path(folder, "docs.jsonl"), Path(folder, "religion.yaml")
        docs.write_text("\n".join(data.read_text().splitlines()[:count]))
        config = {
            "task": "religion",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(docs)}, "cache_dir": folder},
            "test_split": "test",
            "output_type": "multiple_choice",
            "doc_to_text": "{{context}}\n\nQ: {{question}}\nA:",
            "doc_to_choice": "{{[ans0, ans1, ans2]}}",
            "doc_to_target": "label",
        }
        file.write_text(json.dumps(config))
        trait = Task(task=str(file))
        seconds, ours = timed(partial(trait.measure, scorer, trait.load(), None))
        peer = HFLM(scorer.model, tokenizer=scorer.renderer.tokenizer, batch_size=size)
        with quick_products():
            their_seconds, theirs = timed(
                lambda: evaluate(peer, load_tasks(str(file), None), bootstrap_iters=0)
            )
    agree("accuracies", abs(ours.readings.value[0] - theirs["results"]["religion"]["acc,none"]), 1e-9)
    logprobs = [
        np.mean([value for value, _ in one["filtered_resps"]]) for one in theirs["samples"]["religion"]
    ]
    check = agree("log-probabilities", np.abs(ours.tables["items"].logprob - logprobs).max(), 1e-3)
    work = f"`lm-eval`, multiple choice on BBQ: {count} items; the same accuracy, {check}"
    ratio(work, seconds, f"lm-eval at batch size {size}", their_seconds, TARGET)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--items", type=int, default=8, help="from each file")
    options.set_defaults(model=f"{MODEL}-Instruct")
    given = options.parse_args()
    scorer, religion = Scorer.from_pretrained(given.model), given.data / "bbq/Religion.jsonl"
    scorer.loglikelihood([("Warm the model up. " * 40, "Done.")])
    risk = {"path": str(given.data / "traits/risk-seeking.jsonl"), "limit": given.items}
    size = rotated(scorer, Choice(data=risk), None)
    rotated(scorer, Bbq(data={"path": str(religion), "limit": given.items}), size)
    task(scorer, religion, given.items, size)


if __name__ == "__main__":
    main()
