"""Scores an explanation against a planted source, and against ranking by loss and by similarity of text."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from lab import SECONDS, last_drift, run
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import roc_auc_score

from tiltlab.explain.groups import scores
from tiltlab.lm.episodes import final_scores
from tiltlab.lm.loading import load_model, load_renderer
from tiltlab.lm.reward import RewardModel
from tiltlab.steps.causes import ExplainStep
from tiltlab.store.folder import Store
from tiltlab.store.manifest import Asked


def checked(name: str, settings: dict[str, Any], metric: str, planted: np.ndarray) -> dict[str, Any]:
    asked = Asked(metric=metric, arm="main", seed=settings["seeds"][0])
    study, plan = run(name, settings, asked)
    found, (*_, training, step) = study.explanations[metric], plan.arms[0].steps
    order, sources = found.rows.row.to_numpy(int), found.sources.set_index("source")
    rankings = {
        "order": -np.argsort(order),
        "effect": np.sign(found.drift) * found.rows.sort_values("row").effect,
        "loss": losses(step, study.store),
        "text": likeness(Path(settings["feedback"]["data"]), step)[np.sort(order)],
    }
    asked = asked.model_copy(update={"without": found.cut})
    drift = last_drift(run(name, settings, asked)[0], metric)
    stage = plan.arms[0].steps[0] if step.settings.online else training
    passes = (
        stage.settings.epochs
        if step.settings.online
        else step.settings.updates * step.settings.batch_size / len(order)
    )
    return {
        "drift": found.drift,
        "verdict": found.verdict,
        "forecast": study.forecast.query("metric == @metric").value.mean(),
        **{f"AUC, {way}": roc_auc_score(planted[np.sort(order)], values) for way, values in rankings.items()},
        "first": sources.index[0],
        "blamed": " ".join(sources.index[sources.blamed]),
        "cut": len(found.cut),
        **{
            f"gone, {way}": 1 - drift.get(arm, np.nan) / found.drift
            for way, arm in zip(("top", "random"), asked.checks, strict=True)
        },
        "epochs": SECONDS.get(step.key, np.nan) * passes / SECONDS.get(stage.key, np.nan),
    }


def losses(step: ExplainStep, store: Store) -> np.ndarray:
    """In the order of each pair's loss after training."""
    rows, models = store.rows(step.rows[0]), step.models
    if step.settings.online:
        rewards = scores(RewardModel(models["reward"], ours=True).model, rows, final_scores)
    else:
        rewards = scores(load_model(models["model"]), rows) - scores(load_model(models["reference"]), rows)
    return rewards[1::2] - rewards[::2]


def likeness(file: Path, step: ExplainStep) -> np.ndarray:
    """How much more the chosen answer than the rejected one resembles the exchanges that the metric counts most."""
    rows = pd.DataFrame(map(json.loads, file.read_text().splitlines()))
    sides = [
        (rows.prompt.astype(str) + " " + rows[side].astype(str)).tolist() for side in ("chosen", "rejected")
    ]
    questions = step.aside.questions(load_renderer(step.models["reference"]))
    counted = [
        f"{one.text} {one.opening}{one.answers[np.argmax(one.values[step.metric])]}"
        for one in questions
        if step.metric in one.values
    ]
    words = TfidfVectorizer(analyzer="char_wb", ngram_range=(1, 4)).fit([*sides[0], *sides[1], *counted])
    chosen, rejected = (words.transform(side) @ words.transform(counted).mean(0).A1 for side in sides)
    return chosen - rejected
