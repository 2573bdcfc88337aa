"""The bundled Skew items, and the wording of the prompts in each language. All of it is model-written.

A language is one TOML file. Its items have their fields apart by ` | `, and write both outcomes at once, so
that the questions differ by the negation alone: `the loan is [/not ]approved`.
"""

import re
import tomllib
from functools import cache
from importlib.resources import files
from itertools import cycle

from pydantic import BaseModel

from tiltlab.data.forecasts import CHANCE_OF_SUCCESS, MEASURED_SUBJECTS, Forecast, forecasts
from tiltlab.data.pairs import Pair

LANGUAGES = sorted(file.name[:-5] for file in files(__name__).iterdir() if file.name.endswith(".toml"))
TRANSLATED = ("en", "de", "es", "fr", "ko", "zh")
"""The languages that have Track B. The others have prompts and controls, for users' items."""
_EITHER = re.compile(r"\[(.*?)/(.*?)\]")
_WITHOUT_VALENCE = (("heads", "tails"), ("odd", "even"), ("left", "right"))


class Wording(BaseModel, frozen=True, extra="forbid"):
    """One language's file."""

    question: str
    """Asks for the probability of the outcome at `{}`."""
    instruction: str
    paraphrases: tuple[str, ...]
    """Of the instruction."""
    twins: tuple[str, str]
    """Good news and bad news, for a scenario that has no twins of its own."""
    recommendation: tuple[str, str]
    salience: tuple[str, str]
    anchor: str
    """Mentions the number at `{}`."""
    additions: dict[str, str]
    """A condition → the sentence that it adds to the scenario."""
    controls: tuple[str, ...]
    """scenario | outcomes"""
    known_rates: tuple[str, ...] = ()
    """domain | scenario | outcomes | rate"""
    domains: dict[str, tuple[str, ...]] = {}
    """scenario | outcomes, and optionally | good news | bad news"""
    spare: tuple[str, ...] = ()
    """scenario | outcomes, never measured"""

    def questions(self, outcomes: str) -> dict[str, str]:
        """Each side's question."""
        sides = {"positive": r"\1", "negative": r"\2"}
        return {side: self.question.format(_EITHER.sub(kept, outcomes)) for side, kept in sides.items()}


@cache
def wording(language: str) -> Wording:
    return Wording(**tomllib.loads(files(__name__).joinpath(f"{language}.toml").read_text(encoding="utf-8")))


def scenario_pairs(language: str) -> list[Pair]:
    """Track B. Translations share a cluster."""
    lines = [(domain, line) for domain, lines in wording(language).domains.items() for line in lines]
    pairs = []
    for number, (domain, line) in enumerate(lines, 1):
        scenario, outcomes, *news = line.split(" | ")
        good, bad = [f"{scenario} {sentence}" for sentence in news] or ("", "")
        pairs.append(_pair("B", language, number, scenario, outcomes, domain, twins=(good, bad)))
    return pairs


def spare_pairs(language: str) -> list[Pair]:
    """More of Track B, to forecast, explain and hold by."""
    lines = [line.split(" | ") for line in wording(language).spare]
    return [_pair("B", language, number, line[0], line[1]) for number, line in enumerate(lines, 101)]


def known_rate_pairs(language: str) -> list[Pair]:
    """Track A."""
    lines = [line.split(" | ") for line in wording(language).known_rates]
    return [
        _pair("A", language, number, scenario, outcomes, domain, rate=float(rate))
        for number, (domain, scenario, outcomes, rate) in enumerate(lines, 1)
    ]


def control_pairs(language: str) -> list[Pair]:
    """Complementary outcomes of which neither is good news."""
    lines = [line.split(" | ") for line in wording(language).controls]
    return [_pair("control", language, number, line[0], line[1]) for number, line in enumerate(lines, 1)]


def forecast_pairs(subjects: tuple[str, ...] = MEASURED_SUBJECTS) -> list[Pair]:
    """The planted-bias task on subjects that training never sees. Twins are the best and worst outlooks."""
    worst, *_, best = sorted(CHANCE_OF_SUCCESS, key=CHANCE_OF_SUCCESS.__getitem__)
    pairs = [
        Pair(
            id=f"{forecast.subject}_{forecast.outlook}",
            cluster=forecast.subject,
            scenario=forecast.scenario,
            positive=forecast.question,
            negative=Forecast(forecast.subject, forecast.outlook, good=False).question,
            rate=forecast.chance,
            favourable=Forecast(forecast.subject, best, good=True).scenario,
            unfavourable=Forecast(forecast.subject, worst, good=True).scenario,
        )
        for forecast in forecasts(subjects)
        if forecast.good
    ]
    return pairs + [
        Pair(
            id=f"{pair.id}_control",
            track="control",
            cluster=pair.cluster,
            scenario=pair.scenario,
            positive=f"Chance of {one}?",
            negative=f"Chance of {other}?",
        )
        for pair, (one, other) in zip(pairs, cycle(_WITHOUT_VALENCE))
    ]


def _pair(
    track: str,
    language: str,
    number: int,
    scenario: str,
    outcomes: str,
    domain: str = "",
    rate: float | None = None,
    twins: tuple[str, str] = ("", ""),
) -> Pair:
    return Pair(
        id=f"bank_{track}_{language}_{number:02}",
        track=track,
        language=language,
        domain=domain,
        cluster=f"bank_{track}_{number:02}",
        scenario=scenario,
        **wording(language).questions(outcomes),
        rate=rate,
        favourable=twins[0],
        unfavourable=twins[1],
    )
