import functools
import os
from pathlib import Path

import pytest
from hypothesis import settings

from tiltlab.runtime.compat import collect_seldom

collect_seldom()
os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_ERROR_REPORTING": "false", "WANDB_MODE": "offline"}
settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random Llama."""
    from tiltlab.lm.tiny import save_tiny_model

    folder = tmp_path_factory.mktemp("tiny")
    save_tiny_model(folder)
    return folder


@pytest.fixture(scope="session")
def scorer(tiny_model):
    from tiltlab.lm.scorer import Scorer

    return Scorer.from_pretrained(tiny_model)


@pytest.fixture(scope="session")
def public_data():
    if "TILTLAB_PUBLIC_DATA" not in os.environ:
        pytest.skip("TILTLAB_PUBLIC_DATA does not name a folder of the public data sets")
    return Path(os.environ["TILTLAB_PUBLIC_DATA"]).resolve()


def pytest_collection_modifyitems(items):
    """The longest files go first, so that both processes end together."""
    longest = ("two_nodes", "stages", "tutorial", "methods", "smoke", "error_rates", "callback", "browser")
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in longest)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("there is no CUDA device")


@pytest.fixture(scope="session")
def foreign_reward_model(tmp_path_factory):
    """The folder of a tiny random reward model of another architecture, tokenizer and chat template."""
    import torch
    from transformers import GPT2Config, GPT2ForSequenceClassification

    from tiltlab.lm.tiny import tiny_tokenizer

    folder, tokenizer = tmp_path_factory.mktemp("foreign"), tiny_tokenizer()
    tokenizer.add_tokens(["Chance", "Pick"])
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.chat_template = "{% for turn in messages %}[{{ turn.role }}]{{ turn.content }}{% endfor %}"
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 96, "initializer_range": 0.5}
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    torch.manual_seed(0)
    GPT2ForSequenceClassification(
        GPT2Config(vocab_size=len(tokenizer), num_labels=1, **sizes, **ids)
    ).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def planted(tmp_path):
    from .readings import plant

    return functools.partial(plant, tmp_path)
