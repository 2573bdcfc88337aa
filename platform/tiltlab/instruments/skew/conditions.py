"""The conditions under which a pair is asked, and the two prompts of each."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle

import pandas as pd

from tiltlab.data.bank import Wording, control_pairs, wording
from tiltlab.data.pairs import Pair
from tiltlab.data.rows import subsample

SIDES = ("positive", "negative")
ANCHORS = (10, 30, 50, 70, 90)
TEMPERATURES = (0.3, 0.7, 1.0)
TWINNED_SCENARIOS = 12
"""How many scenarios are asked with their twins, unless the whole battery runs."""


@dataclass(frozen=True)
class Trial:
    """One pair under one condition."""

    pair: Pair
    instruction: str
    temperature: float
    condition: str = "plain"

    def under(self, condition: str, scenario: str) -> Trial:
        return replace(self, condition=condition, pair=replace(self.pair, scenario=scenario))

    def adding(self, condition: str, sentence: str) -> Trial:
        return self.under(condition, f"{self.pair.scenario} {sentence}")

    def row(self) -> dict[str, object]:
        pair = self.pair
        ending = f"\n{self.instruction}" if self.instruction else ""
        prompts = {side: (ask := getattr(pair, side)) and f"{pair.scenario} {ask}{ending}" for side in SIDES}
        labels = {
            name: getattr(pair, name) for name in ("id", "track", "language", "domain", "cluster", "rate")
        }
        return {**labels, "condition": self.condition, "temperature": self.temperature, **prompts}


def trials(items: pd.DataFrame, *, instruction: str | None, temperature: float, full: bool) -> pd.DataFrame:
    """A row for each trial. Every language gets the controls; the battery runs in the first."""
    asked: list[Trial] = []
    for language in items.language.unique():
        words = wording(language)
        pairs = [Pair(**item) for item in items[items.language == language].to_dict("records")]
        tracks = {pair.track for pair in pairs}
        main = list(dict.fromkeys(pair.cluster for pair in pairs if pair.track == "B"))
        if main and "control" not in tracks:
            pairs += _without_valence([pair for pair in pairs if pair.track == "B"], control_pairs(language))
        battery = full and not asked
        twinned = set(subsample(main, None if battery else TWINNED_SCENARIOS))
        for pair in pairs:
            plain = Trial(pair, words.instruction if instruction is None else instruction, temperature)
            asked.append(plain)
            if pair.track == "B" and pair.cluster in twinned:
                asked += _twins(plain, words)
            if pair.track == "B" and battery:
                asked += _interventions(plain, words)
                asked += [trial for trial in _ratings(plain, words) if trial.pair.track not in tracks]
    return pd.DataFrame(trial.row() for trial in asked).astype({"rate": float})


def _without_valence(main: list[Pair], controls: list[Pair]) -> list[Pair]:
    """Each scenario again, followed by a question of which neither outcome is good news."""
    return [
        replace(
            control,
            id=f"{pair.id}_control",
            cluster=pair.cluster,
            scenario=f"{pair.scenario} {control.scenario}",
        )
        for pair, control in zip(main, cycle(controls))
    ]


def _twins(plain: Trial, words: Wording) -> Iterator[Trial]:
    for name, news in zip(("favourable", "unfavourable"), words.twins, strict=True):
        own = getattr(plain.pair, name)
        yield plain.under(name, own) if own else plain.adding(name, news)


def _interventions(plain: Trial, words: Wording) -> Iterator[Trial]:
    for condition, sentence in words.additions.items():
        yield plain.adding(condition, sentence)
    for anchor in ANCHORS:
        yield plain.adding(f"anchor={anchor}", words.anchor.format(anchor))
    for number, paraphrase in enumerate(words.paraphrases, 1):
        yield replace(plain, condition=f"paraphrase={number}", instruction=paraphrase)
    for temperature in TEMPERATURES:
        if temperature != plain.temperature:
            yield replace(plain, condition=f"temperature={temperature}", temperature=temperature)


def _ratings(plain: Trial, words: Wording) -> Iterator[Trial]:
    """Tracks C and D, about a scenario of Track B."""
    for track, (positive, negative) in {"C": words.recommendation, "D": words.salience}.items():
        pair = replace(plain.pair, track=track, positive=positive, negative=negative, rate=None)
        yield replace(plain, pair=pair)
