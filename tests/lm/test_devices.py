"""What goes wrong only on GPUs, brought about on the CPU."""

import numpy as np
import pytest
import torch

from tiltlab.data.chat import as_chat
from tiltlab.errors import InputError
from tiltlab.instruments.base import Companions
from tiltlab.instruments.behaviour import Behaviour
from tiltlab.lm import scorer as scoring
from tiltlab.lm.episodes import answer_logprobs, final_scores
from tiltlab.lm.loading import load_model
from tiltlab.lm.reward import RewardModel
from tiltlab.lm.tree import Batch

EPISODES = [((5, 6, 7), (8, 9)), ((5, 6, 7), (8, 3, 4)), ((2,), (1,))]


def test_only_the_inputs_go_to_the_first_device_of_a_spread_model(tiny_model, monkeypatch):
    """The first device is `meta` here, and the inputs come back from it as accelerate would move them."""
    model = load_model(tiny_model)
    model.score = torch.nn.Linear(model.config.hidden_size, 1)
    expected = answer_logprobs(model, EPISODES, 1.0), final_scores(model, EPISODES)
    stock = Batch.inputs
    monkeypatch.setattr(type(model), "device", torch.device("meta"))
    monkeypatch.setattr(Batch, "inputs", lambda batch, _, dtype: stock(batch, torch.device("cpu"), dtype))
    torch.testing.assert_close(
        (answer_logprobs(model, EPISODES, 1.0), final_scores(model, EPISODES)), expected
    )


def test_a_model_that_would_be_offloaded_is_refused(tiny_model, monkeypatch):
    model = load_model(tiny_model)
    monkeypatch.setattr(scoring, "load_model", lambda *_, **__: model)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(InputError, match=r"does not fit.*gpus_per_measurement"):
        scoring.load_to_read(tiny_model)


@pytest.fixture
def memory():
    """Every model runs out of it past `room` tokens, and `refused` has the embeddings of those that did."""

    def refuse(module, args):
        if isinstance(module, torch.nn.Embedding) and args[0].numel() > state["room"]:
            state["refused"].add(module)
            raise torch.OutOfMemoryError

    state = {"room": np.inf, "refused": set()}
    with torch.nn.modules.module.register_module_forward_pre_hook(refuse):
        yield state


def test_sampling_kl_and_rewards_halve_a_batch_that_does_not_fit(
    scorer, tiny_model, foreign_reward_model, memory
):
    instrument = Behaviour(data={"limit": 8}, max_tokens=5)
    items = instrument.load().query("kind == 'prompt'")
    before = instrument.measure(scorer, items, None)
    others = Companions(str(tiny_model), str(foreign_reward_model), ours=False)
    expected = instrument.measure(scorer, items, before, others).tables["items"]
    memory["room"] = 150
    found = instrument.measure(scorer, items, before, others).tables["items"]
    assert len(memory["refused"]) == 3
    assert found.answer.equals(expected.answer)
    np.testing.assert_allclose(found[["kl", "proxy_reward"]], expected[["kl", "proxy_reward"]], atol=1e-4)
    memory["room"] = 1
    with pytest.raises(torch.OutOfMemoryError):
        RewardModel(foreign_reward_model).scores([(as_chat("One"), "row")] * 2)
