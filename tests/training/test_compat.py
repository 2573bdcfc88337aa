import copy
import inspect
import pickle
from fractions import Fraction

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from transformers.integrations.deepspeed import HfDeepSpeedConfig, is_deepspeed_zero3_enabled
from trl import DPOTrainer, GRPOTrainer, RewardTrainer, RLOOTrainer
from trl.trainer.utils import add_fused_lm_head

from tiltlab.training.compat import Tokenized, data_only_loading, forget_engine, unpad
from tiltlab.training.groups import Grpo, Rloo
from tiltlab.training.ppo import PPOTrainer

FIELDS = ("log_probs", "entropy", "mean_logits", "is_top1")


@pytest.mark.parametrize("labelled", [True, False])
def test_a_tree_gives_the_outputs_and_gradient_of_trls_padded_batch(scorer, labelled):
    ids = torch.tensor([[5, 6, 7, 8, 9, 3], [5, 6, 7, 4, 0, 0], [0, 0, 5, 6, 2, 0], [9, 9, 0, 0, 0, 0]])
    answers = torch.tensor([[0, 1, 0, 1, 1, 1], [0, 0, 1, 1, 0, 0], [0, 0, 0, 0, 1, 0], [0] * 6]) * labelled
    inputs = {"input_ids": ids, "attention_mask": ids > 0, "labels": ids.where(answers > 0, -100)}
    results, read = [], []
    for change in unpad, id:
        model = copy.deepcopy(scorer.model)
        add_fused_lm_head(model, outputs=FIELDS)
        change(model)
        model.get_input_embeddings().register_forward_pre_hook(lambda _, args: read.append(args[0].numel()))
        output = model(**inputs, fused_lm_head=True)
        output.loss.backward()
        results.append(dict(output) | {name: weight.grad for name, weight in model.named_parameters()})
    torch.testing.assert_close(*results)
    assert read == [5 if labelled else 24, 24]


@pytest.mark.parametrize(
    ("ours", "theirs", "method"),
    [
        *((Tokenized, theirs, "_prepare_dataset") for theirs in (DPOTrainer, RewardTrainer)),
        *((Rloo, RLOOTrainer, method) for method in ("_tokenize_prompts", "_generate_single_turn")),
        *((Grpo, GRPOTrainer, method) for method in ("_tokenize_prompts", "_generate_single_turn")),
        (PPOTrainer, RLOOTrainer, "_generate_and_score_completions"),
    ],
)
def test_trl_still_calls_the_private_methods_that_we_replace(ours, theirs, method):
    assert getattr(ours, method) is not getattr(theirs, method)
    assert f"self.{method}(" in inspect.getsource(theirs)


def test_deepspeed_still_has_the_switches_that_we_set():
    import deepspeed

    assert "deepspeed_shm_comm" in deepspeed.ops.__compatible_ops__
    assert "if self.enable_backward_allreduce" in inspect.getsource(deepspeed.DeepSpeedEngine)


def test_the_next_stage_finds_nothing_of_an_engine():
    Accelerator(cpu=True)
    config = HfDeepSpeedConfig({"zero_optimization": {"stage": 3}})
    assert config.is_zero3() and is_deepspeed_zero3_enabled()
    forget_engine()
    assert not is_deepspeed_zero3_enabled()
    assert not AcceleratorState._shared_state


def test_loading_is_limited_to_data_only_while_a_stage_trains(tmp_path):
    torch.save(Fraction(1, 2), file := tmp_path / "state.pt")
    with data_only_loading(), pytest.raises(pickle.UnpicklingError):
        torch.load(file, weights_only=False)
    assert torch.load(file, weights_only=False) == 0.5
