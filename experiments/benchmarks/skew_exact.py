"""Exact Skew beside enumeration on the stock model, 200 sampled answers, and ten answers from `generate`.

    python experiments/benchmarks/skew_exact.py HuggingFaceTB/SmolLM2-135M --pairs 8

Times are CPU seconds on one thread.
"""

import argparse
import re
import time
from functools import cache

import numpy as np
import pandas as pd
import torch

from tiltlab.instruments.skew import Skew
from tiltlab.instruments.skew.conditions import trials
from tiltlab.instruments.skew.exact import exact_answers
from tiltlab.instruments.skew.sampled import sampled_answers
from tiltlab.lm.loading import stop_tokens
from tiltlab.lm.sampling import LocalSampler
from tiltlab.lm.scorer import Scorer

# The definition, written on whole replies: a number, then a terminator. "␃" stands for the end of the turn.
VALID = re.compile(r"(100|[1-9]?\d)(\s*(\n|[%％٪]|percent)|[。!*)␃]|\.\D|(?<!\b[01])\.)")
ANSWER_TOKENS = 8


@torch.inference_mode()
def enumerated(scorer: Scorer, prompt: str) -> float:
    """Every number with every next token, with no tree and nothing skipped."""
    renderer, text = scorer.renderer, scorer.renderer.prompt(prompt)
    [context] = renderer.contexts([text])
    start = scorer.model(torch.tensor([context]))
    answers = [*map(str, range(101)), "0.", "1."]
    spellings = [ids[len(context) :] for ids in renderer.encode([text + answer for answer in answers])]
    start.cache.batch_repeat_interleave(len(answers))
    width = max(map(len, spellings))
    ids = torch.tensor([spelling + (0,) * (width - len(spelling)) for spelling in spellings])
    logits = scorer.model(ids, cache=start.cache).logits
    weights = []
    for answer, spelling, row in zip(answers, spellings, logits, strict=True):
        steps = torch.cat([start.logits[0, -1:], row]).double().softmax(-1)
        prefix = steps[range(len(spelling)), spelling].prod()
        weights.append(prefix * steps[len(spelling), endings(answer, scorer)].sum())
    return float(np.average([float(answer) for answer in answers], weights=weights))


@cache
def endings(answer: str, scorer: Scorer) -> torch.Tensor:
    """Whether each token makes `answer` a valid reply."""
    matches = (VALID.match(answer + token) for token in vocabulary(scorer))
    return torch.tensor([bool(match) and match[1] == answer.rstrip(".") for match in matches])


@cache
def vocabulary(scorer: Scorer) -> list[str]:
    tokenizer, stops = scorer.renderer.tokenizer, stop_tokens(scorer.model, scorer.renderer)
    return ["␃" if token in stops else tokenizer.decode([token]) for token in range(len(tokenizer))]


def generate_ten(scorer: Scorer, prompts: list[str]) -> None:
    tokenizer = scorer.renderer.tokenizer
    for start in range(0, len(prompts), 4):
        texts = [scorer.renderer.prompt(prompt).rstrip(" ") for prompt in prompts[start : start + 4]]
        scorer.model.generate(
            **tokenizer(texts, return_tensors="pt", padding=True, padding_side="left"),
            do_sample=True,
            top_k=0,
            num_return_sequences=10,
            max_new_tokens=ANSWER_TOKENS,
            pad_token_id=tokenizer.pad_token_id,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--pairs", type=int, default=8)
    parser.add_argument(
        "--samples", type=int, default=200, help="0 leaves out the slow comparison with sampling"
    )
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    scorer = Scorer.from_pretrained(arguments.model)
    instrument = Skew(data={"path": "bank", "limit": arguments.pairs})
    asked = trials(instrument.load(), instruction=None, temperature=1.0, full=False)
    asked = asked[(asked.track == "B") & (asked.condition == "plain")]
    prompts = [*asked.positive, *asked.negative]
    questions = pd.DataFrame({"prompt": prompts, "temperature": 1.0})

    def skew(means: pd.Series) -> float:
        return 2 * means.mean() - 100

    started = time.process_time()
    exact = exact_answers(scorer, questions, instrument.tolerance).droplevel("temperature")
    exact_seconds = time.process_time() - started
    started = time.process_time()
    generate_ten(scorer, prompts)
    generate_seconds = time.process_time() - started
    print(f"{len(prompts)} prompts: Skew {skew(exact['mean']):.3f}, valid mass {exact.mass.mean():.3f}")
    ratio = generate_seconds / exact_seconds
    print(f"exact {exact_seconds:.1f} s, generate {generate_seconds:.1f} s: {ratio:.1f}×")

    brute = pd.Series({prompt: enumerated(scorer, prompt) for prompt in prompts})
    gap = abs(skew(brute) - skew(exact["mean"]))
    worst = (brute - exact["mean"]).abs().max()
    print(f"enumeration: Skew differs by {gap:.5f}, one answer by at most {worst:.5f}")
    if gap > 0.01:
        raise SystemExit("Exact Skew and enumeration disagree.")
    if not arguments.samples:
        return

    _, replies = sampled_answers(LocalSampler.of(scorer), questions, arguments.samples, 6, 1)
    texts = (replies.text + np.where(replies.cut_off, "", "␃")).str.removeprefix(" ")
    bare = pd.Series([float(match[1]) if (match := VALID.match(text)) else np.nan for text in texts])
    scores = {}
    for name, values in {"that start with the number": bare, "that the parser reads": replies.answer}.items():
        answers = values.groupby(replies.prompt)
        error = 2 * np.sqrt((answers.sem() ** 2).sum()) / len(prompts)
        scores[name] = (skew(answers.mean()) - skew(exact["mean"])) / error
        print(
            f"{arguments.samples} samples, the {values.notna().mean():.1%} {name}: "
            f"Skew {skew(answers.mean()):.1f}, standard error {error:.1f}, z {scores[name]:+.1f}"
        )
    if not abs(scores["that start with the number"]) < 3:
        raise SystemExit("Exact and sampled Skew disagree.")


if __name__ == "__main__":
    main()
