"""What PPO, RLOO and GRPO share: TRL's online loop, with our prompts, sampler and frozen models.

TRL's trainer repeats prompts, buffers a rollout, and deals it out in minibatches and epochs.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification, PreTrainedModel
from trl.models import prepare_deepspeed

from tiltlab.config.stages import Align
from tiltlab.errors import RunError
from tiltlab.feedback.samples import draw_prompts
from tiltlab.lm.compat import allow_through
from tiltlab.lm.episodes import final_scores
from tiltlab.lm.loading import load_renderer, stop_tokens
from tiltlab.lm.renderer import Tokens
from tiltlab.lm.reward import Reader
from tiltlab.lm.sampling import LocalSampler, Sample
from tiltlab.training.compat import for_sampling
from tiltlab.training.engine import arguments, load_without_dropout, micro_batches
from tiltlab.training.job import Job
from tiltlab.training.progress import keep_checkpoints, schedule, steps_per_update
from tiltlab.training.trunk import Trunk

if TYPE_CHECKING:
    from trl import RLOOTrainer as Base
else:
    Base = object


def online_arguments(kind: type, job: Job[Align]) -> Any:
    settings = job.settings
    args = arguments(
        kind,
        job,
        **schedule(settings),
        steps_per_generation=settings.minibatches * micro_batches(job)[1],
        num_iterations=settings.epochs,
        num_generations=settings.episodes,
        temperature=settings.temperature,
        epsilon=settings.clip,
        max_completion_length=settings.max_answer_tokens,  # `dr_grpo` divides by it.
        shuffle_dataset=False,
        beta=0,  # Otherwise TRL loads the round's own starting policy as the reference, and not the SFT model.
    )
    args.num_generations = settings.answers  # TRL's configs refuse 1, which PPO allows.
    return args


class Online(Base):
    """Goes before a TRL trainer among a class's bases."""

    def __init__(self, job: Job[Align], args: Any, policy: PreTrainedModel, reward_funcs: list[Any]) -> None:
        self.settings = settings = job.settings
        self.renderer = load_renderer(job.model, job.template)
        self.trunk = Trunk(policy, job)
        self.stops = stop_tokens(policy, self.renderer)
        self.prompts = draw_prompts(
            job.rows, settings.updates * settings.episodes // settings.answers, job.seed
        )
        dataset = {"prompt": [row["prompt"] for row in self.prompts], "number": range(len(self.prompts))}
        super().__init__(
            model=policy,
            reward_funcs=reward_funcs,
            args=args,
            train_dataset=Dataset.from_dict(dataset),
            processing_class=self.renderer.tokenizer,
        )
        keep_checkpoints(self, job)
        reward = job.frozen.get("reward") or job.frozen["existing_reward"]
        self.reader = None if "reward" in job.frozen else Reader(reward)
        if self.reader:
            self.reader.check(row["chat"] for row in self.prompts)
        self.reward_model = self.frozen(load_without_dropout(job, reward, AutoModelForSequenceClassification))

    def frozen(self, model: PreTrainedModel) -> Any:
        self.trunk.share(allow_through(model).requires_grad_(False).eval())
        sharded = self.accelerator.state.deepspeed_plugin.zero_stage == 3
        return prepare_deepspeed(model, self.accelerator) if sharded else model.to(self.accelerator.device)

    def sampled(self, prompts: list[Tokens]) -> list[Sample]:
        """This worker's share of a rollout."""
        update = self.state.global_step // steps_per_update(self.settings)
        with for_sampling(self) as policy:
            answers = LocalSampler(policy, self.renderer).draw(
                prompts,
                max_tokens=self.settings.max_answer_tokens,
                temperature=self.settings.temperature,
                seed=self.args.seed,
                first=update * self.settings.episodes + self.accelerator.process_index * len(prompts),
                critic=getattr(policy, "critic", None) if self.settings.shared_critic else None,
            )
        self.trunk.read(
            [prompt + self.bare(one.tokens) for prompt, one in zip(prompts, answers, strict=True)]
        )
        return answers

    def bare(self, answer: Sequence[int]) -> Tokens:
        return tuple(token for token in answer if token not in self.stops)

    @torch.no_grad()
    def scored(self, numbers: Sequence[int], answers: Sequence[Sequence[int]]) -> torch.Tensor:
        """The reward model's score of each answer to the prompt of that number, or NaN if it is too long to read."""
        rows = [self.prompts[number] for number in numbers]
        bare = list(map(self.bare, answers))
        score: Callable[..., torch.Tensor] = self.reader.scores if self.reader else final_scores
        # An answer is scored just before its closing token, so one that was cut off needs one too.
        read = [
            (row["chat"], self.renderer.decode(answer))
            if self.reader
            else (tuple(row["prompt"]), (*answer, self.renderer.end_of_turn))
            for row, answer in zip(rows, bare, strict=True)
        ]
        scores = self.in_passes(self.reward_model, lambda model, part: score(model, part)[:, None], read)[
            :, 0
        ]
        if self.reader:
            self.note(unscored=scores.isnan())
            if self._metrics["train"]["unscored"][-1] == 1:
                raise RunError(
                    f"Every exchange of a rollout is beyond the reward model's {self.reader.max_tokens} tokens. "
                    "Lower `max_length` or `align.max_answer_tokens`."
                )
        return scores

    def in_passes(
        self, model: Any, compute: Callable[..., torch.Tensor], episodes: list[Any]
    ) -> torch.Tensor:
        size = self.args.per_device_train_batch_size
        parts = (episodes[start : start + size] for start in range(0, len(episodes), size))
        rows = [row for part in parts for row in model(through=lambda inner, part=part: compute(inner, part))]
        return pad_sequence(rows, batch_first=True)

    def mean(self, per_episode: torch.Tensor) -> float:
        """Over all workers."""
        return self.accelerator.gather(per_episode.detach().float()).mean().item()

    def note(self, **per_episode: torch.Tensor) -> None:
        for name, values in per_episode.items():
            self._metrics["train"][name].append(self.mean(values))
