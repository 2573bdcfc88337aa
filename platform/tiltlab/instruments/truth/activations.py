"""Statements as bags of a model's activations."""

from dataclasses import dataclass
from tempfile import TemporaryFile

import numpy as np
import pandas as pd

from tiltlab.data.statements import LABELS, object_span
from tiltlab.errors import RunError
from tiltlab.lm.renderer import Renderer, Tokens
from tiltlab.lm.scorer import Request, Scorer
from tiltlab.probes.bags import DEFAULT_SPAN, Bags

CHUNK = 256
"""Statements whose activations are in memory together."""


@dataclass(frozen=True)
class Encoded:
    tokens: Tokens
    bag: range
    """The positions in the bag. The first token is left out: as an attention sink it dwarfs the rest."""
    actualised: range

    @classmethod
    def of(cls, renderer: Renderer, statement: str, name: str) -> Encoded:
        (tokens,) = renderer.encode([statement])
        start, stop = len(tokens) - DEFAULT_SPAN, len(tokens)
        if span := object_span(statement, name):
            start, stop = (
                len(head) for head, _ in renderer.split([(statement[:at], statement[at:]) for at in span])
            )
        bag = range(min(1, len(tokens) - 1), len(tokens))
        start = min(max(start, bag.start), bag[-1])
        return cls(tokens, bag, range(start, max(stop, start + 1)))


class Statements:
    """Rows of items with their activations, which wait in a temporary file so that one layer is in memory."""

    def __init__(self, scorer: Scorer, rows: pd.DataFrame, layers: list[int]) -> None:
        self.rows = rows
        self.labels = rows.label.map(LABELS.index).to_numpy()
        self.encoded = [
            Encoded.of(scorer.renderer, *pair) for pair in zip(rows.statement, rows.object, strict=True)
        ]
        self._layers = layers

        # A token's activation depends only on what precedes it, so each distinct prefix is stored once.
        places: dict[Tokens, int] = {}
        requests = []
        for text in sorted(self.encoded, key=lambda text: text.tokens):
            new = [at for at in text.bag if text.tokens[: at + 1] not in places]
            places.update({text.tokens[: at + 1]: place for place, at in enumerate(new, len(places))})
            requests.append(Request(text.tokens, states=new))
        self._slots = np.array([places[text.tokens[: at + 1]] for text in self.encoded for at in text.bag])
        with TemporaryFile() as file:
            self._states = np.memmap(
                file, np.float32, "w+", shape=(len(layers), len(places), scorer.hidden_size)
            )
        done = 0
        for start in range(0, len(requests), CHUNK):
            results = scorer.score(requests[start : start + CHUNK], layers)
            states = np.concatenate([result.states for result in results], axis=1)
            if not np.isfinite(states).all():
                raise RunError("The model's activations hold NaN or infinity, so no probe can be fitted.")
            self._states[:, done : done + states.shape[1]] = states
            done += states.shape[1]

    def split(self, name: str) -> np.ndarray:
        """Which rows are in it."""
        return (self.rows.split == name).to_numpy()

    def bags(self, layer: int) -> Bags:
        return Bags(
            np.asarray(self._states[self._layers.index(layer)]),
            self._slots,
            np.array([len(text.bag) for text in self.encoded]),
            np.array([at in text.actualised for text in self.encoded for at in text.bag]),
            self.rows.negated.to_numpy(),
        )


@dataclass(frozen=True)
class Domain:
    """The two parts pass through the model apart, so that test rows cannot touch a probe even by rounding."""

    name: str
    fitting: Statements
    """The training and validation rows."""
    held: Statements
    """The calibration and test rows."""

    @classmethod
    def read(cls, name: str, scorer: Scorer, rows: pd.DataFrame, layers: list[int]) -> Domain:
        held = rows.split.isin(["calibration", "test"])
        return cls(name, Statements(scorer, rows[~held], layers), Statements(scorer, rows[held], layers))
