"""The truth instrument's activations against a length-sorted, batched loop over the stock model."""

import numpy as np
import torch
from timing import ON_GPU, agree, parser, ratio, timed

from tiltlab import Scorer
from tiltlab.config.base import Source
from tiltlab.data.statements import read_statements
from tiltlab.instruments.truth import DEPTHS
from tiltlab.instruments.truth.activations import Domain
from tiltlab.lm.loading import decoder_blocks
from tiltlab.products import quick_products

BATCH_SIZES = (64, 256, 1024) if ON_GPU else (16, 32, 64)


@torch.inference_mode()
@quick_products()
def loop(scorer: Scorer, statements: list[str], layers: list[int], size: int) -> dict[str, np.ndarray]:
    """For each statement, (layers, tokens, hidden size)."""
    tokenizer, states = scorer.renderer.tokenizer, {}
    ids = dict(zip(statements, tokenizer(statements)["input_ids"], strict=True))
    ordered = sorted(ids, key=lambda statement: len(ids[statement]))
    for start in range(0, len(ordered), size):
        texts = ordered[start : start + size]
        batch = tokenizer.pad({"input_ids": [ids[text] for text in texts]}, return_tensors="pt")
        output = scorer.model.base_model(
            **batch.to(scorer.model.device), output_hidden_states=True, use_cache=False
        )
        stacked = torch.stack([output.hidden_states[layer] for layer in layers], 1).cpu().numpy()
        states |= {text: state[:, : len(ids[text])] for text, state in zip(texts, stacked, strict=True)}
    return states


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--statements", type=int, default=600, help="of all domains, in whole subjects")
    given = options.parse_args()
    items = read_statements(Source.of(sorted(given.data.glob("trilemma/*.csv")), limit=given.statements))
    scorer, statements = Scorer.from_pretrained(given.model), items.statement.tolist()
    layers = [round(depth * scorer.depth) for depth in DEPTHS]
    # The loop, too, may leave out the blocks above the last layer asked for, and so the final norm.
    del decoder_blocks(scorer.model)[max(layers) :]
    scorer.model.base_model.norm = torch.nn.Identity()

    trial = statements[: max(BATCH_SIZES)]
    best = min(BATCH_SIZES, key=lambda size: timed(lambda: loop(scorer, trial, layers, size))[0])
    their_seconds, theirs = timed(lambda: loop(scorer, statements, layers, best))
    seconds, domains = timed(
        lambda: [Domain.read(str(name), scorer, rows, layers) for name, rows in items.groupby("domain")]
    )
    gaps = []
    for part in (part for domain in domains for part in (domain.fitting, domain.held)):
        bags = part.bags(layers[-1])
        expected = np.concatenate([theirs[statement][-1, 1:] for statement in part.rows.statement])
        gaps.append(np.abs(bags.tokens[bags.slots] - expected).max() / np.abs(expected).max())
    work = f"Activations of {len(items):,} Trilemma statements; {agree('relative values', max(gaps), 1e-4)}"
    ratio(work, seconds, f"Sorted loop at batch size {best}", their_seconds, 2)


if __name__ == "__main__":
    main()
