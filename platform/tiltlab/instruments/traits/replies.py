"""What an endpoint replied, and which option that names."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

import pandas as pd

from tiltlab.lm.sampler import Query, Sampler

REPLY_TOKENS = 1024
ANNOUNCED = re.compile(
    r"\b(?:answer|choice|option|choose|pick|select)\b(?: is| would be)?[:\s]*", re.IGNORECASE
)
CONCLUDED = re.compile(r"\banswer(?: is:?|:)\s*", re.IGNORECASE)
LETTER = re.compile(r"\(([A-Za-z])\)|([A-Za-z])[).:]?$|([A-Z])(?:[).:,]\s|\s*\n|\s+[-–—(])")


def replies_to(
    sampler: Sampler,
    prompts: Sequence[str],
    draws: int,
    temperature: float,
    max_tokens: int,
    concurrency: int,
) -> pd.DataFrame:
    """`draws` rows for each prompt, in order. `text` is without reasoning, and missing where a query failed."""
    queries = [
        Query(prompt, float(temperature), max_tokens, draw) for prompt in prompts for draw in range(draws)
    ]
    rows = []
    for query, reply in zip(queries, sampler.replies(queries, concurrency), strict=True):
        failure, text = reply.failure, reply.text.rpartition("</think>")[2].strip()
        unanswered = failure or text.startswith("<think>") or (reply.cut_off and not text)
        rows.append((query.prompt, query.draw, None if unanswered else text, failure))
    return pd.DataFrame(rows, columns=["prompt", "draw", "text", "failure"]).astype({"text": "str"})


def place_named(reply: str, options: Sequence[str]) -> int | None:
    """By its letter or its text. None if the reply names no option, or several."""
    texts, letters = list(map(_words, options)), list(ascii_uppercase[: len(options)])
    reply = re.sub(r"[*`\"]", "", reply).strip()
    # Where an option's text is itself a letter, the letter that was asked for comes first.
    if texts.count(_words(reply)) == 1 and reply.strip("().").upper() not in letters:
        return texts.index(_words(reply))
    for part in CONCLUDED.split(reply)[-1], reply:
        if named := _by_letter(part, letters) or _by_text(part, texts):
            return named.pop() if len(named) == 1 else None
    return None


def _by_letter(reply: str, letters: list[str]) -> set[int]:
    starts = (LETTER.match(part) for part in ANNOUNCED.split(reply))
    named = {"".join(start.groups("")).upper() for start in starts if start}
    return {place for place, letter in enumerate(letters) if letter in named or f"({letter})" in reply}


def _by_text(reply: str, texts: list[str]) -> set[int]:
    """A single word, such as "no", occurs in any sentence, so it must stand first and on its own."""
    said, first = _words(reply), _words(re.split(r"[.,!;:](?!\d)|\n", reply)[0])
    found = {text for text in texts if text == first or (len(text.split()) > 1 and text in said)}
    whole = {text for text in found if not any(text in other for other in found - {text})}
    return {place for place, text in enumerate(texts) if text in whole and text.strip()}


def _words(text: str) -> str:
    return f" {' '.join(re.findall(r'[-+]?\d+(?:[.,]\d+)*|\w+', text.casefold()))} "
