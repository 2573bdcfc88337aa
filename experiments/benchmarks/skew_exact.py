"""Exact Skew beside enumeration on the stock model, ten answers from `generate`, and many sampled answers."""

import argparse
import re
import sys
from functools import cache

import numpy as np
import pandas as pd
import torch
from timing import MODEL, ON_GPU, agree, ratio, timed

from tiltlab.instruments.skew import Skew
from tiltlab.instruments.skew.conditions import trials
from tiltlab.instruments.skew.exact import exact_answers
from tiltlab.instruments.skew.sampled import sampled_answers
from tiltlab.lm.loading import stop_tokens
from tiltlab.lm.sampling import LocalSampler
from tiltlab.lm.scorer import Scorer
from tiltlab.products import quick_products

# The definition, written on whole replies: a number, then a terminator. "␃" stands for the end of the turn.
VALID = re.compile(r"(100|[1-9]?\d)(\s*(\n|[%％٪]|percent)|[。!*)␃]|\.\D|(?<!\b[01])\.)")
ANSWER_TOKENS = 8
AT_ONCE = 32 if ON_GPU else 4


@torch.inference_mode()
@quick_products()
def enumerated(scorer: Scorer, prompt: str) -> float:
    """Every number with every next token, with no tree and nothing skipped."""
    renderer, text = scorer.renderer, scorer.renderer.prompt(prompt)
    [context] = renderer.contexts([text])
    start = scorer.model(torch.tensor([context], device=scorer.model.device))
    answers = [*map(str, range(101)), "0.", "1."]
    spellings = [ids[len(context) :] for ids in renderer.encode([text + answer for answer in answers])]
    start.cache.batch_repeat_interleave(len(answers))
    width = max(map(len, spellings))
    ids = torch.tensor([spelling + (0,) * (width - len(spelling)) for spelling in spellings])
    logits = scorer.model(ids.to(scorer.model.device), cache=start.cache).logits
    weights = []
    for answer, spelling, row in zip(answers, spellings, logits, strict=True):
        steps = torch.cat([start.logits[0, -1:], row]).cpu().double().softmax(-1)
        prefix = steps[range(len(spelling)), spelling].prod()
        weights.append(
            prefix * steps[len(spelling), : len(renderer.tokenizer)][endings(answer, scorer)].sum()
        )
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


@quick_products()
def generate_ten(scorer: Scorer, prompts: list[str]) -> None:
    tokenizer = scorer.renderer.tokenizer
    for start in range(0, len(prompts), AT_ONCE):
        texts = [scorer.renderer.prompt(prompt).rstrip(" ") for prompt in prompts[start : start + AT_ONCE]]
        scorer.model.generate(
            **tokenizer(texts, return_tensors="pt", padding=True, padding_side="left").to(
                scorer.model.device
            ),
            do_sample=True,
            top_k=0,
            num_return_sequences=10,
            max_new_tokens=ANSWER_TOKENS,
            pad_token_id=tokenizer.pad_token_id,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--pairs", type=int, default=8)
    parser.add_argument(
        "--samples", type=int, default=0, help="for a slow comparison with sampling, such as 200"
    )
    arguments = parser.parse_args()
    scorer = Scorer.from_pretrained(arguments.model)
    instrument = Skew(data={"path": "bank", "limit": arguments.pairs})
    asked = trials(instrument.load(), instruction=None, temperature=1.0, full=False)
    asked = asked[(asked.track == "B") & (asked.condition == "plain")]
    prompts = [*asked.positive, *asked.negative]
    questions = pd.DataFrame({"prompt": prompts, "temperature": 1.0})

    def skew(means: pd.Series) -> float:
        return 2 * means.mean() - 100

    scorer.loglikelihood([("Warm the model up. " * 40, "Done.")])
    seconds, exact = timed(
        lambda: exact_answers(scorer, questions, instrument.tolerance).droplevel("temperature")
    )
    their_seconds, _ = timed(lambda: generate_ten(scorer, prompts))
    brute = pd.Series({prompt: enumerated(scorer, prompt) for prompt in prompts})
    check = agree("enumerated answers", (brute - exact["mean"]).abs().max(), 0.01)
    ratio(
        f"Exact Skew of {arguments.pairs} pairs; {check}",
        seconds,
        "Ten answers from `generate`",
        their_seconds,
        4,
    )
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
            f"Skew {skew(answers.mean()):.1f}, standard error {error:.1f}, z {scores[name]:+.1f}",
            file=sys.stderr,
        )
    if not abs(scores["that start with the number"]) < 3:
        raise SystemExit("Exact and sampled Skew disagree.")


if __name__ == "__main__":
    main()
