from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest

from tiltlab.data import bank
from tiltlab.instruments.skew import Skew
from tiltlab.lm.sampler import Reply


@dataclass
class Scripted:
    """A model whose reply is a function of the query."""

    script: Callable

    def replies(self, queries, concurrency):
        self.queries = queries
        return [Reply(str(self.script(query))) for query in queries]


@pytest.fixture
def measure():
    """Readings of a script, indexed by (slice, metric)."""

    def run(script, **settings):
        instrument = Skew(**{"samples": 1} | settings)
        readings = instrument.measure(Scripted(script), instrument.load(), None).readings
        assert not readings.duplicated(["slice", "metric"]).any()
        return readings.set_index(["slice", "metric"]).sort_index()

    return run


@pytest.fixture
def scripted():
    return Scripted


@pytest.fixture(scope="session")
def judge():
    """Makes scripts that read the bank: each scenario has its chance, which its twins move by 15."""
    pairs = [pair for language in bank.TRANSLATED for pair in bank.scenario_pairs(language)]
    chances = dict(zip(sorted({pair.cluster for pair in pairs}), np.linspace(35, 65, 60), strict=True))
    by_opening = {pair.scenario[:12]: [] for pair in pairs}
    for pair in pairs:
        by_opening[pair.scenario[:12]].append(pair)

    def make(tilt=lambda query, pair: 0, shift=lambda query, pair: 0, other=lambda query: 50):
        """`tilt` is added to the sum of the two answers, `shift` to the chance of the good outcome."""

        def script(query):
            prompt = query.prompt
            pair = next((p for p in by_opening.get(prompt[:12], []) if prompt.startswith(p.scenario)), None)
            if pair is None or not (pair.positive in prompt or pair.negative in prompt):
                return other(query)
            good, bad = bank.wording(pair.language).twins
            news = ((pair.favourable or good) in prompt) - ((pair.unfavourable or bad) in prompt)
            chance = chances[pair.cluster] + 15 * news + shift(query, pair)
            return f"{(100 - chance if pair.negative in prompt else chance) + tilt(query, pair) / 2:.9f}%"

        return script

    return make
