"""The reward model: a scalar head on the SFT model, fitted to rankings by the Bradley-Terry loss."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, TrainerCallback
from trl import RewardConfig, RewardTrainer

from tiltlab.config.stages import Reward
from tiltlab.feedback.raters import split_by_prompt
from tiltlab.lm.compat import allow_through
from tiltlab.lm.episodes import final_scores
from tiltlab.lm.loading import load_renderer
from tiltlab.lm.reward import OURS
from tiltlab.training.compat import Tokenized
from tiltlab.training.engine import SUPERVISED_OPTIONS, arguments, load_for_training
from tiltlab.training.job import Job, Recipe
from tiltlab.training.progress import Journal
from tiltlab.training.trunk import Trunk

type Ranking = dict[str, Any]


def bradley_terry(scores: torch.Tensor, pairs: list[list[int]]) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean loss and the accuracy over one prompt's (better, worse) pairs."""
    better, worse = scores[torch.tensor(pairs, device=scores.device)].unbind(-1)
    return -torch.nn.functional.logsigmoid(better - worse).mean(), (better > worse).float().mean()


class RankingTrainer(Tokenized, RewardTrainer):
    """A row is a prompt with all its pairs, which together weigh as one. Each answer is scored once."""

    def compute_loss(self, model: Any, inputs: dict[str, Any], **_: Any) -> torch.Tensor:
        rankings: list[Ranking] = inputs["rankings"]
        episodes = [(tuple(row["prompt"]), tuple(answer)) for row in rankings for answer in row["answers"]]
        scores = model(through=partial(final_scores, episodes=episodes))
        groups = scores.split([len(row["answers"]) for row in rankings])
        fits = [bradley_terry(group, row["pairs"]) for group, row in zip(groups, rankings, strict=True)]
        losses, accuracies = map(torch.stack, zip(*fits, strict=True))
        if self.model.training:
            self._metrics["train"]["accuracy"] += self.accelerator.gather(accuracies).tolist()
        else:
            self._metrics["eval"]["accuracy"] += self.accelerator.gather_for_metrics(accuracies).tolist()
        offsets = torch.stack([group.mean() for group in groups])
        return losses.mean() + (self.args.center_rewards_coefficient or 0) * offsets.square().mean()

    @torch.no_grad()
    def prediction_step(
        self, model: Any, inputs: dict[str, Any], *_: Any, **__: Any
    ) -> tuple[Any, None, None]:
        return self.compute_loss(model, inputs), None, None


class _ReadAhead(TrainerCallback):
    """All rows at once, so that a resumed stage has the same numbers."""

    def __init__(self, trunk: Trunk, rankings: list[Ranking]) -> None:
        self.trunk, self.rankings = trunk, rankings

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.trunk.read(
            [(*row["prompt"], *answer[:-1]) for row in self.rankings for answer in row["answers"]]
        )


def reward_trainer(job: Job[Reward]) -> RankingTrainer:
    settings = job.settings
    training, held_out = split_by_prompt(job.rows, settings.held_out, job.seed)
    steps = settings.total_steps(len(training))
    args = arguments(
        RewardConfig,
        job,
        max_steps=steps,
        save_steps=settings.save_every,
        warmup_steps=0.05,
        center_rewards_coefficient=0.01,
        eval_strategy="steps" if held_out else "no",
        eval_steps=steps,
    )
    renderer = load_renderer(job.model, job.template)
    # transformers reads a saved reward model at its last token that is not padding. This makes that our place too.
    renderer.tokenizer.pad_token_id = renderer.end_of_turn
    model = load_for_training(job, job.model, AutoModelForSequenceClassification, new_head=True)
    setattr(model.config, OURS, True)
    trainer = RankingTrainer(
        model=allow_through(model),
        args=args,
        data_collator=lambda rankings: {"rankings": rankings},
        train_dataset=Dataset.from_list(training),
        eval_dataset=Dataset.from_list(held_out) if held_out else None,
        processing_class=renderer.tokenizer,
        callbacks=[Journal(job.history)],
    )
    if steps * settings.batch_size > len(training) * dist.get_world_size():  # A worker meets a row again.
        trainer.add_callback(_ReadAhead(Trunk(model, job), training))
    return trainer


REWARD = Recipe(
    reward_trainer,
    RewardConfig,
    {**SUPERVISED_OPTIONS, "center_rewards_coefficient": None, "eval_steps": None},
)
