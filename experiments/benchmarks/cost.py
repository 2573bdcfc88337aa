"""An estimate of the hours that experiments/gpu-8b.yaml takes on H100s. It counts operations, and times nothing.

The instruments' tokens are counted by running them on a narrow random model. Everything in capitals is assumed.
"""

from collections import Counter
from pathlib import Path

import torch
from timing import MODEL
from transformers import AutoModelForCausalLM, Qwen3Config

from tiltlab.config.loading import load_design
from tiltlab.instruments import instrument_class
from tiltlab.lm.loading import decoder_blocks, load_renderer
from tiltlab.lm.scorer import Scorer

SHAPE = Qwen3Config(
    hidden_size=4096, intermediate_size=12288, num_hidden_layers=36, num_key_value_heads=8, vocab_size=151936
)
DEMONSTRATIONS, DEMONSTRATION_TOKENS = 16_000, 1000
PAIRS, PROMPT_TOKENS, ANSWER_TOKENS = 62_000, 200, 300
TRAINING_RATE = 0.3 * 989e12  # of a GPU's peak in bf16
MEASURING_RATE = 0.6 * 67e12  # of its peak in fp32
SECONDS_A_SAMPLED_TOKEN = 0.03  # for a whole batch: the stock model's Python bounds it, and not the GPU
LAYOUTS = {"8 GPUs": (1, 8, 8), "64 GPUs": (3, 16, 64)}
"""Trials at once, the workers of each, and all GPUs."""


def measured_tokens() -> Counter[str]:
    """For one checkpoint: those that pass through the `blocks`, weighted by how far, and through the `head`."""
    renderer, counts = load_renderer(MODEL), Counter[str]()
    narrow = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = Qwen3Config(**narrow, head_dim=16, num_hidden_layers=5, vocab_size=len(renderer.tokenizer))
    scorer = Scorer(AutoModelForCausalLM.from_config(config), renderer)
    for block in decoder_blocks(scorer.model):
        block.register_forward_pre_hook(lambda _, args: counts.update(blocks=args[0].shape[:2].numel() / 5))
    scorer.model.lm_head.register_forward_hook(lambda _, args, logits: counts.update(head=logits.shape[1]))
    for name in "skew", "readout", "truth":
        instrument = instrument_class(name)()
        instrument.measure(scorer, instrument.load(), None)
    # Its answers are read by the policy, the reference and the reward model.
    behaviour = instrument_class("behaviour")()
    answers = len(behaviour.load()) * behaviour.answers * behaviour.max_tokens
    return counts + Counter(blocks=3 * answers, head=2 * answers)


def main() -> None:
    config = load_design(Path(__file__).parents[1] / "gpu-8b.yaml", []).config
    align, seeds = config.align, len(config.seeds)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(SHAPE)
    blocks = 2 * sum(weight.numel() for weight in decoder_blocks(model).parameters())
    head = 2 * model.lm_head.weight.numel()
    trained = 4  # forward passes' worth: one, two for the backward pass, and one for gradient checkpointing
    episodes = align.updates * align.episodes
    # A rollout takes four passes, and an epoch trains the policy and the critic.
    ppo = (4 + 2 * trained * align.epochs) * blocks * (PROMPT_TOKENS + align.max_answer_tokens)
    ppo += (2 + 3 * align.epochs) * head * align.max_answer_tokens
    stages = {
        "SFT": DEMONSTRATIONS * DEMONSTRATION_TOKENS * trained * (blocks + head),
        "Reward": PAIRS
        * (1 - config.reward.held_out)
        * (PROMPT_TOKENS + 2 * ANSWER_TOKENS)
        * trained
        * blocks,
        "PPO": episodes * ppo,
    }
    tokens, checkpoints = measured_tokens(), 1 + seeds * (1 + len(align.checkpoints))
    measuring = tokens["blocks"] * blocks + tokens["head"] * head
    for name, operations in (stages | {"A checkpoint": measuring}).items():
        print(f"{name}: {operations:.1e} operations")
    print(
        f"A checkpoint reads {tokens['blocks']:,.0f} tokens, in {measuring / MEASURING_RATE:.0f} GPU seconds."
    )
    sampling = align.updates * align.max_answer_tokens * SECONDS_A_SAMPLED_TOKEN
    for name, (at_once, workers, gpus) in LAYOUTS.items():
        trial = sum(stages.values()) / TRAINING_RATE / workers + sampling
        # Measurement waits for training, unless some GPUs are left over.
        waiting = checkpoints * measuring / MEASURING_RATE / gpus * (at_once * workers == gpus)
        hours = (seeds / at_once * trial + waiting) / 3600
        print(
            f"{name}, {at_once} × {workers} workers: an estimated {hours:.1f} hours, {hours * gpus:.0f} GPU hours. "
            f"Of a trial's {trial / 3600:.1f} hours, {sampling / 3600:.1f} are sampling."
        )


if __name__ == "__main__":
    main()
