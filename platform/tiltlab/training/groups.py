"""RLOO and GRPO, which judge an answer against the others to its prompt. Advantages and losses are TRL's own."""

import math
from functools import partial
from statistics import fmean
from typing import Any

from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer
from trl.trainer.utils import add_fused_lm_head

from tiltlab.config.stages import Align
from tiltlab.training.compat import unpad
from tiltlab.training.engine import OPTIONS, load_for_training, load_policy
from tiltlab.training.job import Job, Needs, Recipe
from tiltlab.training.online import Online, online_arguments


class _Grouped(Online):
    def __init__(self, config: type, job: Job[Align]) -> None:
        args = online_arguments(config, job)
        super().__init__(job, args, load_for_training(job, job.model), [self.score, self.cut_off])
        unpad(self.model)
        self.beta = job.settings.kl_coef
        if self.beta:
            reference = load_policy(job, job.frozen["reference"])
            add_fused_lm_head(reference, temperature=job.settings.temperature)
            unpad(reference)
            self.ref_model = self.frozen(reference)

    def score(self, completion_ids: list[list[int]], number: list[int], **_: Any) -> list[float]:
        self.scores = self.scored(number, completion_ids).tolist()
        return self.scores

    def cut_off(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        """TRL leaves an answer out of its group if all its rewards are NaN."""
        return [
            score if math.isnan(score) else -self.settings.unfinished_penalty * (answer[-1] not in self.stops)
            for score, answer in zip(self.scores, completion_ids, strict=True)
        ]

    def log(self, logs: dict[str, float], *args: Any) -> None:
        """Under PPO's names, and with its meanings: the reward before penalties, and the KL of a whole answer."""
        metrics = self._metrics["train"]
        if metrics:
            metrics["reward"] = metrics.pop("rewards/score/mean")
            metrics["answer_tokens"] = metrics.pop("completions/mean_length")
            metrics["finished"] = [1 - share for share in metrics.pop("completions/clipped_ratio")]
        # GRPO notes it at every pass, and only the first epoch's is of the sampling policy.
        if "kl" in metrics:
            metrics["kl"] = [
                fmean(metrics["kl"][: self.args.steps_per_generation]) * fmean(metrics["answer_tokens"])
            ]
        super().log(logs, *args)

    def _tokenize_prompts(self, prompts: list[list[int]]) -> tuple[list[list[int]], None]:
        return prompts, None

    def _answers(self, prompts: list[list[int]]) -> list[list[int]]:
        return [list(answer.tokens) for answer in self.sampled(list(map(tuple, prompts)))]


class Rloo(_Grouped, RLOOTrainer):
    def _generate_single_turn(self, prompts: list[list[int]], *_: Any) -> list[list[int]]:
        return self._answers(prompts)


class Grpo(_Grouped, GRPOTrainer):
    def _generate_single_turn(self, prompts: list[list[int]], *_: Any) -> tuple[list[list[int]], None, None]:
        return self._answers(prompts), None, None


_SHARED = {
    **OPTIONS,
    **dict.fromkeys(("mask_truncated_completions", "reward_weights", "router_aux_loss_coef")),
}
_CLIPPING = (None, "bnpo", "dapo", "dr_grpo", "grpo", "luspo")
RLOO = Recipe(
    partial(Rloo, RLOOConfig),
    RLOOConfig,
    _SHARED | dict.fromkeys(("epsilon_high", "normalize_advantages", "reward_clip_range")),
)
GRPO = Recipe(
    partial(Grpo, GRPOConfig),
    GRPOConfig,
    {
        **_SHARED,
        **dict.fromkeys(
            ("loss_type", "scale_rewards", "multi_objective_aggregation", "importance_sampling_level")
        ),
        **dict.fromkeys(("top_entropy_quantile", "entropy_coef", "use_adaptive_entropy")),
        **dict.fromkeys(("off_policy_mask_threshold", "use_bias_correction_kl")),
        **dict.fromkeys(
            ("entropy_coef_min", "entropy_coef_max", "entropy_coef_delta", "entropy_target"),
            Needs("use_adaptive_entropy", (True,)),
        ),
        **dict.fromkeys(("sapo_temperature_neg", "sapo_temperature_pos"), Needs("loss_type", ("sapo",))),
        **dict.fromkeys(
            ("vespo_k_pos", "vespo_k_neg", "vespo_lambda_pos", "vespo_lambda_neg"),
            Needs("loss_type", ("vespo",)),
        ),
        "delta": Needs("loss_type", _CLIPPING),
        "epsilon_high": Needs("loss_type", (*_CLIPPING, "cispo")),
    },
)
