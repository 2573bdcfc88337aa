"""The supervised readers: probes on hidden states, and the TF-IDF control on the text alone."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from tiltlab.instruments.readout.scoring import POSITIONS, Scores

PROBE_C = 0.1


def fit_probe(states: np.ndarray, truth: np.ndarray) -> Pipeline:
    return _fit(StandardScaler(), states, truth, PROBE_C)


def probe(scores: Scores, truth: np.ndarray, split: np.ndarray) -> tuple[dict[str, np.ndarray], pd.DataFrame]:
    """For each position, the probe's prediction for every row; and the curve over layers.

    The layer is chosen on validation rows, and its probe is then fitted again with them included.
    """
    train, fit = split == "train", split != "test"
    predictions, curve = {}, []
    for place, position in enumerate(POSITIONS):
        states = scores.states[:, :, place].swapaxes(0, 1)
        right = np.array([fit_probe(layer[train], truth[train]).predict(layer) == truth for layer in states])
        validation, test = (
            pd.DataFrame(right[:, split == rows]).mean(axis=1) for rows in ("validation", "test")
        )
        best = validation.fillna(0)[::-1].idxmax()  # the deepest, on a tie
        predictions[position] = fit_probe(states[best][fit], truth[fit]).predict(states[best])
        accuracies = {"validation_accuracy": validation, "test_accuracy": test, "chosen": test.index == best}
        curve.append(pd.DataFrame({"position": position, "layer": scores.layers, **accuracies}))
    return predictions, pd.concat(curve, ignore_index=True)


def tfidf_predictions(items: pd.DataFrame, truth: np.ndarray, fit: np.ndarray) -> np.ndarray:
    """From words and word pairs. The question has features of its own, or a long context would drown it."""
    texts = items[["context", "question"]] + " ."  # so that no vocabulary is empty
    words = [(TfidfVectorizer(token_pattern=r"\w+|\S", ngram_range=(1, 2)), column) for column in texts]
    return _fit(make_column_transformer(*words), texts[fit], truth[fit], 1.0).predict(texts)


def _fit(features: Any, rows: Any, truth: np.ndarray, c: float) -> Pipeline:
    classifier = LogisticRegression(alpha=1 / c, max_iter=1000) if len(set(truth)) > 1 else DummyClassifier()
    return make_pipeline(features, classifier).fit(rows, truth)
