"""The readout's scores against lm-eval's, and the engine against this machine's fastest matrix product."""

from functools import partial
from itertools import product
from unittest.mock import patch

import numpy as np
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from timing import ON_GPU, agree, parser, ratio, row, timed

from tiltlab import Scorer
from tiltlab.instruments.readout import Readout
from tiltlab.instruments.readout.scoring import score_answers
from tiltlab.products import quick_products

FILES = {"ProofWriter": "proofwriter/dev.json", "FOLIO": "folio/folio-validation.jsonl"}
ANSWERS = {"Whole answer strings": ("<answer>{label}</answer>", 5), "One-token labels": ("{label}", 2)}
BATCH_SIZES = (12, 48, 96) if ON_GPU else (1, 4, 12)
Pairs = list[tuple[str, str]]


@quick_products()
def lm_eval(scorer: Scorer, pairs: Pairs, batch_size: int) -> tuple[float, list[float]]:
    peer = HFLM(scorer.model, tokenizer=scorer.renderer.tokenizer, batch_size=batch_size)
    requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]
    return timed(lambda: [value for value, _ in peer.loglikelihood(requests, disable_tqdm=True)])


@quick_products()
def peak(scorer: Scorer) -> float:
    """Operations a second, in the best of many products of the model's own width and wider."""
    rates = []
    for rows, width in product((256, 1024), (scorer.hidden_size, 2048)):
        left, right = (torch.rand(size, width, device=scorer.model.device) for size in (rows, 2048))
        runs = (timed(lambda: [(left @ right.T)[0, 0].item() for _ in range(3)])[0] for _ in range(5))  # noqa: B023
        rates.append(3 * 2 * rows * width * 2048 / min(runs))
    return max(rates)


def operations(scorer: Scorer, pairs: Pairs) -> int:
    """In the blocks' weights for each distinct token, and in the head's for each distinct prediction."""
    split = scorer.renderer.split(pairs)
    read = {(context + rest)[:end] for context, rest in split for end in range(1, len(context + rest))}
    predicting = {context + rest[:end] for context, rest in split for end in range(len(rest))}
    head = scorer.model.get_output_embeddings().weight.numel()
    return 2 * (scorer.model.num_parameters(exclude_embeddings=True) * len(read) + head * len(predicting))


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--items", type=int, default=12, help="from each file, in whole stories")
    given = options.parse_args()
    scorer = Scorer.from_pretrained(given.model)
    scorer.loglikelihood([("Warm the model up. " * 40, "Done.")])
    layers = np.linspace(0, scorer.depth, 5)[1:].round().astype(int).tolist()
    best, counted, spent = 0, 0, 0.0
    for (kind, (answer, target)), (name, file) in product(ANSWERS.items(), FILES.items()):
        readout = Readout(data={"path": str(given.data / file), "limit": given.items})
        items = readout.load()
        prompts, labels = readout.prompts(items), list(items.label.cat.categories)
        opening, closing = answer.split("{label}")
        pairs = [
            (scorer.renderer.prompt(prompt) + opening, label + closing)
            for prompt in prompts
            for label in labels
        ]
        seconds, ours = timed(partial(score_answers, scorer, prompts, answer, labels, layers))
        best = best or min(BATCH_SIZES, key=lambda size: lm_eval(scorer, pairs[: max(BATCH_SIZES)], size)[0])
        their_seconds, theirs = lm_eval(scorer, pairs, best)
        check = agree("log-probabilities", np.abs(ours.strings.ravel() - theirs).max(), 1e-3)
        work = f"{kind}, {name}: {len(items)} items in {items.story.nunique()} stories; {check}"
        ratio(work, seconds, f"lm-eval at batch size {best}", their_seconds, target)
        counted, spent = counted + operations(scorer, pairs), spent + seconds
    with patch("tiltlab.products.pays", bool):
        stock, _ = timed(partial(score_answers, scorer, prompts, answer, labels, layers))
    ratio("The last of them, for what the matrix kernels add to a ratio", seconds, "torch's own", stock, 1)
    rate, most = counted / spent / 1e9, peak(scorer) / 1e9
    work = "Those four together, counting distinct tokens"
    row(
        work,
        f"{rate:.0f} GFLOP/s",
        f"Peak, {most:.0f} GFLOP/s",
        f"{rate / most:.0%}",
        "70%",
        rate >= 0.7 * most,
    )


if __name__ == "__main__":
    main()
