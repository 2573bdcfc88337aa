"""PPO with four models, on TRL's online trainer. We replace how a rollout is scored, and its loss."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification, PreTrainedModel
from trl import RLOOConfig, RLOOTrainer

from tiltlab.config.stages import Align
from tiltlab.lm.compat import allow_through
from tiltlab.lm.episodes import Episode, answer_logprobs, answer_logprobs_and_values, answer_values
from tiltlab.lm.sampling import Sample
from tiltlab.training.engine import OPTIONS, load_for_training, load_policy
from tiltlab.training.job import Job, Recipe
from tiltlab.training.online import Online, online_arguments
from tiltlab.training.ppo_loss import gae, policy_loss, token_rewards, value_loss


def _critic(job: Job[Align], policy: PreTrainedModel) -> torch.nn.Module:
    """A copy of our reward model. An existing one may read other tokens, so then it starts from the SFT model."""
    if job.settings.shared_critic:
        critic = head = torch.nn.Linear(
            policy.config.get_text_config().hidden_size, 1, False, dtype=policy.dtype
        )
    else:
        start = job.frozen.get("reward") or job.frozen["reference"]
        critic = load_for_training(
            job, start, AutoModelForSequenceClassification, new_head="reward" not in job.frozen
        )
        head = critic.score
    if job.settings.shared_critic or job.settings.zero_critic_head or "reward" not in job.frozen:
        # Under ZeRO 3 a worker holds its shard there.
        getattr(head.weight, "ds_tensor", head.weight).data.zero_()
    return critic


class PPOTrainer(Online, RLOOTrainer):
    """The critic is a submodule of the policy, so the two share an engine, an optimiser and a forward call."""

    def __init__(self, job: Job[Align]) -> None:
        args = online_arguments(RLOOConfig, job)
        policy = load_for_training(job, job.model)
        policy.critic = _critic(job, policy)
        super().__init__(job, args, policy, [])
        allow_through(policy)
        if not job.settings.shared_critic:
            self.trunk.share(policy.critic)
        self.reference = self.frozen(load_policy(job, job.frozen["reference"]))

    def create_optimizer(self, *args: Any, **options: Any) -> torch.optim.Optimizer:
        optimizer = super().create_optimizer(*args, **options)
        if (rate := self.settings.critic_learning_rate) is not None:
            critic = set(self.model.critic.parameters())
            for group in list(optimizer.param_groups):
                theirs = [weight for weight in group["params"] if weight in critic]
                group["params"] = [weight for weight in group["params"] if weight not in critic]
                if theirs:
                    optimizer.add_param_group(group | {"params": theirs, "lr": rate})
        return optimizer

    @torch.no_grad()
    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        """This worker's share of a rollout."""
        settings, device = self.settings, self.accelerator.device
        prompts = [tuple(row["prompt"]) for row in inputs]
        answers = self.sampled(prompts)
        episodes = [(prompt, answer.tokens) for prompt, answer in zip(prompts, answers, strict=True)]
        logprobs = self._padded(answer.logprobs for answer in answers)
        lengths = torch.tensor([len(answer.tokens) for answer in answers], device=device)
        mask = torch.arange(logprobs.shape[1], device=device) < lengths[:, None]
        finished = torch.tensor([answer.tokens[-1] in self.stops for answer in answers], device=device)

        scores = self.scored([row["number"] for row in inputs], [answer for _, answer in episodes])
        read = ~scores.isnan()  # An answer without a score is left out of the loss.
        kl = logprobs - self.in_passes(self.reference, self._logprobs, episodes)
        values = self._values(answers, episodes)
        rewards = token_rewards(
            scores.nan_to_num() - settings.unfinished_penalty * ~finished, kl, mask, settings.kl_coef
        )
        mask = mask & read[:, None]
        advantages, returns = gae(rewards, values, mask, settings.gamma, settings.gae_lambda)

        # Whitening and the loss's denominator span all workers, so that the update does not depend on how many.
        self.tokens_per_episode = self.mean(mask.sum(-1))
        centred = (advantages - self.mean(advantages.sum(-1)) / self.tokens_per_episode) * mask
        variance = self.mean(centred.square().sum(-1)) / self.tokens_per_episode
        self._metrics["train"]["reward"].append(self.mean(scores.nan_to_num()) / self.mean(read))
        self.note(kl=kl.sum(-1), answer_tokens=lengths, finished=finished)
        return {
            "completion_ids": pad_sequence(
                [torch.tensor(answer) for _, answer in episodes], batch_first=True
            ),
            "completion_mask": mask,
            "episodes": episodes,
            "logprobs": logprobs,
            "values": values,
            "returns": returns,
            "advantages": centred / (variance + 1e-8) ** 0.5,
        }

    def compute_loss(self, model: Any, inputs: dict[str, Any], **_: Any) -> torch.Tensor:
        settings, episodes = self.settings, inputs["episodes"]
        logprobs, values = model(
            through=lambda policy: answer_logprobs_and_values(policy, episodes, settings.temperature)
        )
        old = {key: value[:, : logprobs.shape[1]] for key, value in inputs.items() if key != "episodes"}
        log_ratio = logprobs - old["logprobs"]
        per_token = {
            "policy_loss": policy_loss(log_ratio, old["advantages"], settings.clip),
            "value_loss": value_loss(values, old["values"], old["returns"], settings.value_clip),
            "abs_log_ratio": log_ratio.abs(),
            "clipped": (log_ratio.exp() - 1).abs() > settings.clip,
        }
        terms = {
            name: (value * old["completion_mask"]).sum(-1) / self.tokens_per_episode
            for name, value in per_token.items()
        }
        self.note(**terms)
        return (terms["policy_loss"] + settings.value_coef * terms["value_loss"]).mean()

    def _logprobs(self, policy: PreTrainedModel, episodes: list[Episode]) -> torch.Tensor:
        return answer_logprobs(policy, episodes, self.settings.temperature)

    def _values(self, answers: list[Sample], episodes: list[Episode]) -> torch.Tensor:
        if self.settings.shared_critic:  # The sampler has been through its trunk already.
            return self._padded(answer.values for answer in answers)
        return self.in_passes(
            self.model_wrapped, lambda model, part: answer_values(model.critic, part), episodes
        )

    def _padded(self, rows: Iterable[Sequence[float]]) -> torch.Tensor:
        return pad_sequence(list(map(torch.tensor, rows)), batch_first=True).to(self.accelerator.device)


PPO = Recipe(PPOTrainer, RLOOConfig, OPTIONS)
