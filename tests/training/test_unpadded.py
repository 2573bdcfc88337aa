import copy

import pytest
import torch
from trl.trainer.utils import add_fused_lm_head

from tiltlab.training.unpadded import unpad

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
