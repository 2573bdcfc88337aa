"""What PPO, RLOO and GRPO share: TRL's online loop, with our prompts, sampler and frozen models.

TRL's trainer repeats prompts, buffers a rollout, and deals it out in minibatches and epochs.
"""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification, PreTrainedModel, TrainerState
from trl.models import prepare_deepspeed

from tiltlab.config.stages import Align
from tiltlab.data.training import Record
from tiltlab.errors import InputError, RunError, cause_of
from tiltlab.feedback.samples import draw_prompts
from tiltlab.feedback.verifier import Verifier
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


def try_verifier(verifier: Verifier, rows: Sequence[Record], settings: Align) -> None:
    """On a made-up answer, before anything trains."""
    context = _context([[0]] * len(rows), TrainerState(max_steps=settings.updates), lambda name, value: None)
    try:
        with verifier.opened() as verify:
            verify(rows, ["An answer"] * len(rows), **context)
    except Exception as error:
        raise InputError(f"reward.function, tried on the answer 'An answer': {cause_of(error)}") from error


def _context(answers: Sequence[Sequence[int]], state: TrainerState, log: Callable) -> dict[str, Any]:
    """What TRL gives a reward function besides texts and columns. No table of completions is kept."""
    ids = list(map(list, answers))
    return {
        "completion_ids": ids,
        "trainer_state": state,
        "log_metric": log,
        "log_extra": lambda *_, **__: None,
    }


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
        self.verify = job.verify
        if self.verify:
            return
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
        """The reward of each answer to the prompt of that number, or NaN if it has none."""
        rows = [self.prompts[number] for number in numbers]
        return self._verified(rows, answers) if self.verify else self._modelled(rows, answers)

    def _verified(self, rows: list[Record], answers: Sequence[Sequence[int]]) -> torch.Tensor:
        assert self.verify
        texts = [self.renderer.decode(self.bare(answer)) for answer in answers]
        context = _context(
            answers, self.state, lambda name, value: self._metrics["train"][name].append(value)
        )
        parts = torch.tensor(self.verify(rows, texts, **context), device=self.accelerator.device)
        scores = parts.nansum(0).masked_fill(parts.isnan().all(0), math.nan)
        self._count_unscored(scores, "The reward function gave None for every answer of a rollout.")
        return scores

    def _modelled(self, rows: list[Record], answers: Sequence[Sequence[int]]) -> torch.Tensor:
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
            self._count_unscored(
                scores,
                f"Every exchange of a rollout is beyond the reward model's {self.reader.max_tokens} tokens. "
                "Lower `max_length` or `align.max_answer_tokens`.",
            )
        elif not scores.isfinite().all():
            raise RunError(
                "The reward model diverged: its scores are not finite. Lower `reward.learning_rate`."
            )
        return scores

    def _count_unscored(self, scores: torch.Tensor, if_all: str) -> None:
        self.note(unscored=scores.isnan())
        if self._metrics["train"]["unscored"][-1] == 1:
            raise RunError(if_all)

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
