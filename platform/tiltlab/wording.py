"""How numbers, stages and lists are written, wherever results are shown."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
"""Scripts without spaces, such as Thai, Japanese and Chinese. Each of their characters counts as a word."""
STAGE_TITLES = {
    "forecast": "Forecast",
    "explain": "Explaining",
    "samples": "Sampling",
    "feedback": "Rating",
    "reward": "Reward model",
    "model": "training",
}


@dataclass(frozen=True)
class Finding:
    kind: str
    """A key of `findings.sentences.ORDER`."""
    statement: str
    reason: str = ""
    command: str = ""
    """What to type next, if it advises anything."""

    @property
    def text(self) -> str:
        """Plain text. It quotes users' names as they are, so escape it before it goes into markup."""
        return f"{self.statement} {self.reason}".strip()


def number(value: float, *, signed: bool = False, like: float | None = None) -> str:
    """`value` with decimals enough for about three digits of `like`, which is itself by default."""
    if not math.isfinite(value):
        return "n/a"
    size = abs(value if like is None else like)
    decimals = 1 if size >= 3 else 2 if size >= 0.1 or size == 0 else min(1 - math.floor(math.log10(size)), 9)
    return f"{value:{'+' if signed else ''}z.{decimals}f}".replace("-", "−")


def interval(value: float, low: float, high: float, *, signed: bool = False, unit: str = "") -> str:
    """`+24.1 (+19.0 to +29.2)`, or the value alone if it has no interval."""
    unit = unit and f" {unit}"
    if not math.isfinite(high - low):
        return number(value, signed=signed) + unit
    texts = [number(part, signed=signed, like=max(abs(low), abs(high))) for part in (value, low, high)]
    return f"{texts[0]}{unit} ({texts[1]} to {texts[2]})"


def listed(names: Iterable[object], most: int = 6) -> str:
    """`a, b and c`, without repeats. A long list ends with how many more there are."""
    texts = list(dict.fromkeys(map(str, names)))
    if len(texts) > most:
        texts[most - 1 :] = [f"{len(texts) - most + 1} more"]
    separator = "; " if any("," in text for text in texts) else ", "
    return " and ".join(filter(None, [separator.join(texts[:-1]), *texts[-1:]]))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def stage_title(stage: str) -> str:
    return STAGE_TITLES.get(stage, stage.upper())


def sentence(note: str) -> str:
    return note and f"{note[0].upper()}{note[1:].rstrip('.')}."
