from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from tiltlab.api import lay_out
from tiltlab.config.loading import load_design
from tiltlab.config.resources import Resources
from tiltlab.errors import InputError
from tiltlab.plan.estimates import estimate, size_of, worker_bytes
from tiltlab.runtime.preflight import check_storage
from tiltlab.store.folder import Store


def planned(model, out, *overrides):
    design = load_design("smoke", [f"model={model}", "only=[skew]", *overrides])
    _, plan, store = lay_out(design, out)
    return plan, design.config, store


def test_parameters_are_counted_without_loading_them(tiny_model):
    model, size = AutoModelForCausalLM.from_pretrained(tiny_model), size_of(str(tiny_model))
    assert size.whole == model.num_parameters()
    assert size.blocks == tuple(sum(p.numel() for p in block.parameters()) for block in model.model.layers)


@pytest.mark.parametrize(
    ("settings", "device", "host"),
    [
        ({"workers": 1}, 16, 0),
        ({"workers": 64}, 2 + 14 / 64, 0),
        ({"workers": 64, "zero_stage": 3}, 16 / 64, 0),
        ({"workers": 4, "offload": True}, 2, 14 / 4),
    ],
)
def test_mixed_precision_adam_takes_sixteen_bytes_a_parameter_before_sharding(settings, device, host):
    assert worker_bytes(1, 1, 0, Resources(precision="bf16", **settings)) == (device, host)


@pytest.mark.parametrize(
    ("overrides", "files"), [([], 7), (["resources.keep=final"], 5), (["resources.precision=bf16"], 3.5)]
)
def test_disk_is_that_of_the_files_to_be_kept(tiny_model, tmp_path, overrides, files):
    """One SFT model, and for each of two arms a reward model and two checkpoints."""
    one = (tiny_model / "model.safetensors").stat().st_size
    assert estimate(*planned(tiny_model, tmp_path, *overrides)).weights == pytest.approx(
        files * one, rel=0.02
    )


def test_a_plan_too_large_for_the_disk_is_refused(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(Store, "free_bytes", 2_000_000)
    check_storage(*planned(tiny_model, tmp_path))
    with pytest.raises(InputError, match=r"2\.0 MB free, and the weights still to be saved take 3\.4 MB"):
        check_storage(*planned(tiny_model, tmp_path, "align.updates=10"))
    check_storage(*planned(tiny_model, tmp_path, "align.updates=10", "resources.keep=final"))


def test_disk_counts_frozen_tensors_once_and_adapters_as_adapters(tiny_model, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    whole, block = model.num_parameters(), sum(p.numel() for p in model.model.layers[-1].parameters())
    adapter, _ = get_peft_model(
        model, LoraConfig(r=16, target_modules="all-linear")
    ).get_nb_trainable_parameters()
    for setting, parameters in (("top_layers=1", whole + 6 * block), ("lora=true", (1 + 6 * 2) * adapter)):
        overrides = (f"{stage}.{setting}" for stage in ("sft", "reward", "align"))
        assert estimate(*planned(tiny_model, tmp_path, *overrides)).weights == 4 * parameters


def test_the_longest_episodes_of_the_1b_study_fit_its_gpu():
    """What autograd keeps for a token is counted on the meta device, in the shapes of OLMo-2-0425-1B."""
    config = load_design(Path(__file__).parents[2] / "experiments/gpu-1b.yaml").config
    sizes = {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
    }
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model("olmo2", vocab_size=100352, **sizes)
        ).bfloat16()
    kept, hidden = {}, torch.empty(1, 8, 2048, dtype=torch.bfloat16, device="meta", requires_grad=True)
    turns = model.model.rotary_emb(hidden, torch.arange(8, device="meta")[None])
    with torch.autograd.graph.saved_tensors_hooks(
        lambda one: kept.setdefault(one.untyped_storage(), one), id
    ):
        model.model.layers[0](hidden, position_embeddings=turns)
    weights = {weight.untyped_storage() for weight in model.parameters()}
    token = 16 * sum(storage.nbytes() for storage in kept.keys() - weights) / 8
    both = (
        2 * model.num_parameters() - model.lm_head.weight.numel()
    )  # a policy, and a model with a scalar head
    state, _ = worker_bytes(2 * both, both, 0, config.resources)
    episode = (
        2 * token * config.max_length + 3 * 4 * 100352 * config.align.max_answer_tokens
    )  # logits in fp32
    assert state + config.align.micro_batch_size * episode < 0.9 * 80 * 2**30 < state + 8 * episode
