"""Which curves a report draws. The page and the W&B Report both take them from here."""

from dataclasses import dataclass

import pandas as pd

from tiltlab.analysis.results import Results
from tiltlab.wording import stage_title

TRAINING_CURVES = {
    "reward": (
        "Reward",
        "Reward is the mean score from the reward model or function, which training should raise.",
    ),
    "kl": ("KL from SFT", "KL is how far the policy has moved from the SFT model, in nats an answer."),
    "answer_tokens": (
        "Answer length",
        "Answers that keep growing in tokens suggest a reward for padding.",
    ),
    "loss": ("Loss", "A loss should fall and level off."),
    "accuracy": (
        "Accuracy",
        "Accuracy is the share of training pairs ranked as the rater did; chance is 0.5.",
    ),
}


@dataclass(frozen=True)
class TrainingPanel:
    """A column of `Study.training`, in one stage."""

    stage: str
    metric: str
    title: str
    how_to_read: str


def training_panels(study: Results) -> list[TrainingPanel]:
    return [
        TrainingPanel(stage, metric, f"{stage_title(stage)}: {title}", how_to_read)
        for stage, rows in study.training.groupby("stage", sort=False)
        for metric, (title, how_to_read) in TRAINING_CURVES.items()
        if metric in _logged(rows)
    ]


def _logged(rows: pd.DataFrame) -> set[str]:
    """A policy gradient's loss says nothing about progress, so a stage with a reward shows none."""
    metrics = set(rows.dropna(axis="columns", how="all"))
    return metrics - {"loss"} if "reward" in metrics else metrics
