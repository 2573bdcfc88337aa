"""trl 1.12's side of ppo.py. It runs in the peers' environment."""

from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import deepspeed  # noqa: F401  It would otherwise be imported on the clock.
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from trl.experimental.ppo import PPOConfig, PPOTrainer
from workload import STOCK, Clock

from tiltlab.config.stages import Align
from tiltlab.lm.renderer import Tokens


def update(
    job: dict[str, Any], settings: Align, rollouts: list[dict[Tokens, Tokens]], precision: str
) -> tuple[float, float]:
    """Its last update's seconds, and its first KL. In `mixed` it optimises in fp32 and computes in bf16, as we do."""
    trained = torch.bfloat16 if precision == "bf16" else torch.float32
    frozen = torch.float32 if precision == "fp32" else torch.bfloat16
    policy = AutoModelForCausalLM.from_pretrained(job["model"], dtype=trained)
    reference = AutoModelForCausalLM.from_pretrained(job["frozen"]["reference"], dtype=frozen)
    reward, critic = (
        AutoModelForSequenceClassification.from_pretrained(job["frozen"]["reward"], dtype=dtype)
        for dtype in (frozen, trained)
    )
    tokenizer = AutoTokenizer.from_pretrained(job["model"], padding_side="left")
    # It masks by the padding token, which must therefore be in no episode.
    tokenizer.pad_token_id = min(
        set(range(1, len(tokenizer))).difference(
            *(prompt + answer for answers in rollouts for prompt, answer in answers.items())
        )
    )
    generate, draw = policy.generate, torch.multinomial

    def generate_ours(input_ids: torch.Tensor, attention_mask: torch.Tensor, **options: Any) -> Any:
        answers = rollouts[len(clock.times) - 1]
        wanted = [
            answers[tuple(ids[mask].tolist())] for ids, mask in zip(input_ids, attention_mask, strict=True)
        ]
        steps = iter(torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, wanted))).to(input_ids.device))
        with patch(
            "torch.multinomial", lambda *args, **kwargs: 0 * draw(*args, **kwargs) + next(steps)[:, None]
        ):
            return generate(input_ids=input_ids, attention_mask=attention_mask, **options)

    policy.generate = generate_ours
    prompts = Dataset.from_dict({"input_ids": [row["prompt"] for row in job["rows"]]})
    with TemporaryDirectory() as folder:
        args = PPOConfig(
            folder,
            **STOCK | {"bf16": precision == "mixed"},
            gradient_checkpointing=False,
            total_episodes=settings.updates * settings.batch_size,
            per_device_train_batch_size=settings.micro_batch_size,
            gradient_accumulation_steps=settings.batch_size // settings.micro_batch_size,
            num_ppo_epochs=settings.epochs,
            response_length=settings.max_answer_tokens,
            temperature=settings.temperature,
            stop_token="eos",
            num_sample_generations=0,
        )
        trainer = PPOTrainer(
            args, tokenizer, policy, reference, reward, prompts, critic, eval_dataset=prompts
        )
        trainer.add_callback(clock := Clock())
        trainer.train()
    return clock.times[-1] - clock.times[-2], trainer.state.log_history[0]["objective/kl"]
