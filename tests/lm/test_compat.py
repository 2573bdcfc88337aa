import subprocess
import sys

import torch
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from tiltlab.lm.compat import BlockMask, allow_through, attention_of
from tiltlab.lm.scorer import Scorer
from tiltlab.lm.tree import Batch, grow


def test_scoring_leaves_attention_as_it_was(tiny_model, scorer):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    config = dict(vars(model.config))
    Scorer(model, scorer.renderer).loglikelihood([("Once", " upon"), ("Once", " more")])
    assert AttentionInterface()["sdpa"] is sdpa_attention_forward
    assert vars(model.config) == config
    assert attention_of(model.config) == "sdpa"


def test_a_block_mask_reaches_torch_even_if_it_is_moved_and_detached(scorer):
    model, rows = scorer.model, [(5, *range(first, first + 70)) for first in (6, 7)]
    batch = Batch(grow(rows, model.config))
    inputs = batch.inputs(model.device, model.dtype)
    inputs["attention_mask"] = inputs["attention_mask"].to(model.device, copy=True).detach()
    assert isinstance(inputs["attention_mask"], BlockMask)
    logits = model(**inputs).logits
    assert type(logits) is torch.Tensor
    torch.testing.assert_close(logits[0, batch.paths[1]], model(torch.tensor(rows[1:])).logits[0])


def test_a_function_of_a_model_runs_inside_its_hooks(tiny_model):
    model = allow_through(AutoModelForCausalLM.from_pretrained(tiny_model))
    model.register_forward_hook(lambda _, __, output: output + 1)
    assert model(through=lambda inner: inner.config.num_hidden_layers) == 3


def test_training_fetches_no_kernel_for_bitsandbytes():
    code = """
import kernels
asked = []
kernels.get_kernel = lambda *args, **_: asked.append(args)
import tiltlab.training.stages, tiltlab.training.ppo, bitsandbytes
assert not asked, asked
"""
    subprocess.run([sys.executable, "-c", code], check=True)
