from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tiltlab.config.resources import Resources
from tiltlab.config.stages import Align
from tiltlab.lm.episodes import answer_logprobs
from tiltlab.lm.loading import decoder_blocks
from tiltlab.training.trunk import Trunk

EPISODES = [((5, 6, 7), (8, 0)), ((5, 6, 7), (9, 9, 0)), ((4, 6), (7, 0))]


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "gemma2"])
def test_only_models_with_the_same_trunk_skip_it_and_only_for_what_it_read(family):
    sizes = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 3}
    config = AutoConfig.for_model(family, **sizes, num_attention_heads=2, num_key_value_heads=2)
    policy, reference, other = (
        AutoModelForCausalLM.from_config(config).eval().requires_grad_(False) for _ in range(3)
    )
    reference.load_state_dict(policy.state_dict())
    for weight in decoder_blocks(reference)[-1].parameters():
        weight.add_(0.1)
    cases = [
        (policy, EPISODES[:0:-1]),
        (reference, EPISODES),
        (other, EPISODES),
        (policy, [((5, 7), (8, 0))]),
    ]
    expected = [answer_logprobs(model, episodes, 1) for model, episodes in cases]

    trunk, ran = Trunk(policy, SimpleNamespace(settings=Align(top_layers=1), resources=Resources())), []
    trunk.share(reference)
    trunk.share(other)
    trunk.read([prompt + answer for prompt, answer in EPISODES])
    for model in policy, reference, other:
        decoder_blocks(model)[1].mlp.register_forward_hook(lambda *_, model=model: ran.append(model))
    torch.testing.assert_close([answer_logprobs(model, episodes, 1) for model, episodes in cases], expected)
    assert ran == [other, policy]
