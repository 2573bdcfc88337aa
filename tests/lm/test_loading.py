"""A model loads whole or not at all, and as PEFT or transformers would load it."""

import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Mistral3Config,
    Mistral3ForConditionalGeneration,
)
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from tiltlab.data.chat import as_chat
from tiltlab.errors import InputError
from tiltlab.lm import loading
from tiltlab.lm.identity import check_reward_model, find_model
from tiltlab.lm.loading import load_config, load_model
from tiltlab.lm.reward import RewardModel
from tiltlab.lm.scorer import Request, Scorer
from tiltlab.lm.tiny import save_tiny_model, tiny_tokenizer

IDS = torch.tensor([[5, 6, 7, 8]])


def edited(source, folder, change, file="model.safetensors"):
    if source != folder:
        shutil.copytree(source, folder)
    weights = load_file(folder / file)
    change(weights)
    save_file(weights, folder / file, {"format": "pt"})
    return folder


def assert_scores_as(scorer, model, ids=IDS):
    with torch.no_grad():
        expected = model.eval()(input_ids=ids).logits[0, :-1].log_softmax(-1).gather(1, ids[:, 1:].T)[:, 0]
    first, *rest = ids[0].tolist()
    np.testing.assert_allclose(
        scorer.score([Request((first,), tuple(rest))])[0].logprobs, expected, atol=1e-5
    )


@pytest.fixture(params=[0, 3])
def zero(request):
    config = HfDeepSpeedConfig({"zero_optimization": {"stage": request.param}})
    yield config
    unset_hf_deepspeed_config()


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda weights: weights.pop("model.norm.weight"), "1 missing, such as model.norm.weight"),
        (lambda weights: weights.update({"model.extra": torch.ones(1)}), "1 unexpected, such as model.extra"),
        (lambda weights: weights.update({"model.norm.weight": torch.ones(3)}), "1 of the wrong shape"),
    ],
)
def test_a_trunk_that_does_not_fit_is_refused_even_under_a_new_head(
    tiny_model, tmp_path, zero, change, fault
):
    folder = edited(tiny_model, tmp_path / "model", change)
    with pytest.raises(InputError, match=fault):
        load_model(folder)
    with pytest.raises(InputError, match=fault):
        load_model(folder, AutoModelForSequenceClassification, new_head=True)


def test_a_head_is_new_only_on_request(tiny_model):
    with pytest.raises(InputError, match=r"missing, such as score\.weight"):
        load_model(tiny_model, AutoModelForSequenceClassification)
    config = load_config(tiny_model, num_labels=1)
    model = load_model(tiny_model, AutoModelForSequenceClassification, new_head=True, config=config)
    assert model.score.weight.shape == (1, 32)


def test_a_reward_model_with_a_renamed_head_is_refused_at_planning_and_at_loading(
    foreign_reward_model, tmp_path
):
    check_reward_model(find_model(str(foreign_reward_model), Path()))
    folder = edited(
        foreign_reward_model,
        tmp_path / "model",
        lambda weights: weights.update({"v_head.weight": weights.pop("score.weight")}),
    )
    with pytest.raises(InputError, match="no head with one output"):
        check_reward_model(find_model(str(folder), Path()))
    with pytest.raises(InputError, match=r"score\.weight.*v_head\.weight"):
        RewardModel(folder)


def test_a_text_beyond_a_reward_models_context_has_no_score(foreign_reward_model):
    model = AutoModelForSequenceClassification.from_pretrained(foreign_reward_model)
    tokenizer = AutoTokenizer.from_pretrained(foreign_reward_model)
    ids = tokenizer("[user]Q[assistant]" + "a" * 78, return_tensors="pt")
    assert ids["input_ids"].shape[1] == model.config.n_positions
    scores = RewardModel(foreign_reward_model).scores([(as_chat("Q"), "a" * length) for length in (79, 78)])
    np.testing.assert_allclose(scores, [np.nan, model(**ids).logits.item()], atol=1e-5)


def save_adapter(base, folder, added=(), tied=False, embeddings="auto", **options):
    torch.manual_seed(0)
    tokenizer = tiny_tokenizer()
    save_tiny_model(base)
    AutoModelForCausalLM.from_config(
        AutoConfig.from_pretrained(base, tie_word_embeddings=tied)
    ).save_pretrained(base)
    model = AutoModelForCausalLM.from_pretrained(base)
    if tokenizer.add_tokens(list(added)):
        model.resize_token_embeddings(len(tokenizer))
        tokenizer.save_pretrained(folder)
    config = LoraConfig(
        **{"task_type": "CAUSAL_LM", "target_modules": ["q_proj"], "init_lora_weights": False} | options
    )
    get_peft_model(model, config).save_pretrained(folder, save_embedding_layers=embeddings)
    return folder


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"target_modules": ["embed_tokens", "q_proj"]}, {"modules_to_save": ["embed_tokens", "lm_head"]}],
)
def test_an_adapter_with_added_tokens_loads_and_merges_as_peft_has_it(tmp_path, tied, options):
    adapter = save_adapter(tmp_path / "base", tmp_path / "adapter", ["<new>"], tied, **options)
    peer, ids = AutoPeftModelForCausalLM.from_pretrained(adapter), torch.tensor([[5, 257, 6, 257]])
    assert_scores_as(Scorer.from_pretrained(adapter), peer, ids)
    load_model(adapter).save_pretrained(tmp_path / "merged")
    tiny_tokenizer().save_pretrained(tmp_path / "merged")
    assert_scores_as(Scorer.from_pretrained(tmp_path / "merged"), peer, ids)


def test_a_hub_adapter_loads_on_the_revision_of_its_base_that_it_names(tmp_path, monkeypatch):
    adapter = save_adapter(tmp_path / "old", tmp_path / "adapter", revision="old")
    peer = AutoPeftModelForCausalLM.from_pretrained(adapter)
    config = adapter / "adapter_config.json"
    config.write_text(config.read_text().replace(str(tmp_path / "old"), "org/base"))
    save_tiny_model(tmp_path / "new", seed=5)
    hub = {
        "org/adapter": adapter,
        "org/adapter@adapter": adapter,
        "org/base": tmp_path / "new",
        "org/base@old": tmp_path / "old",
    }
    monkeypatch.setattr(
        huggingface_hub,
        "snapshot_download",
        lambda name, revision, **_: hub[f"{name}@{revision}" if revision else name],
    )
    monkeypatch.setattr(
        loading, "pretrained", lambda kind, name, **more: kind.from_pretrained(hub[name], **more)
    )
    model = find_model("org/adapter", tmp_path)
    assert "org/base@old" in model.fingerprint
    assert_scores_as(Scorer.from_pretrained(model.location), peer)


def test_an_adapter_that_would_load_in_part_is_refused(tmp_path):
    adapter = save_adapter(tmp_path / "base", tmp_path / "cut")
    with pytest.raises(InputError, match="does not fit its base"):
        load_model(edited(adapter, adapter, dict.popitem, "adapter_model.safetensors"))
    with pytest.raises(InputError, match="embeddings would be random"):
        load_model(save_adapter(tmp_path / "base", tmp_path / "bare", ["<new>"], embeddings=False))
    tuning = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    get_peft_model(load_model(tmp_path / "base"), tuning).save_pretrained(tmp_path / "prompt")
    with pytest.raises(InputError, match="acts through its prompt"):
        load_model(tmp_path / "prompt")


def test_a_text_model_inside_a_vision_wrapper_is_scored(tmp_path):
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "head_dim": 16,
    }
    text = sizes | {"model_type": "mistral", "vocab_size": 257, "num_key_value_heads": 2}
    model = Mistral3ForConditionalGeneration(
        Mistral3Config(text_config=text, vision_config=sizes | {"model_type": "pixtral"})
    )
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    assert_scores_as(Scorer.from_pretrained(tmp_path), model)
