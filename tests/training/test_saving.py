"""What a checkpoint costs, and that other libraries read it, in a study that is moved."""

import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, AutoPeftModelForSequenceClassification
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from tiltlab.config.stages import Lora
from tiltlab.errors import InputError
from tiltlab.links import LINKS, links
from tiltlab.lm.loading import decoder_blocks, load_config, load_model
from tiltlab.lm.scorer import Scorer
from tiltlab.lm.tiny import tiny_tokenizer
from tiltlab.steps.running import warm_scorer
from tiltlab.store.folder import Store
from tiltlab.training.engine import add_adapters
from tiltlab.training.saving.adapters import save_adapter
from tiltlab.training.saving.shards import save_in_shards

IDS = torch.tensor([[5, 6, 7, 8]])
FAMILIES = {"llama": {"tie_word_embeddings": True}, "gpt2": {}, "mixtral": {"num_local_experts": 3}}


def base_in(folder, family="llama"):
    sizes = {"vocab_size": 258, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 3}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0}
    config = AutoConfig.for_model(family, **sizes, **heads, **FAMILIES[family])
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@torch.no_grad()
def save(store, key, start, top, lora=None, head=False):
    """Moves the trained weights at random. Gives the outputs of the model that was in memory."""
    classifier = {"kind": AutoModelForSequenceClassification, "new_head": True}
    options = classifier | {"config": load_config(start, num_labels=1)} if head else {}
    model = load_model(start, **options).eval().requires_grad_(False)
    blocks = decoder_blocks(model)[-top:]
    add_adapters(model, blocks, lora) if lora else blocks.requires_grad_(True)
    if head:
        model.score.requires_grad_(True)
    trained = {name: one.normal_(0, 0.1) for name, one in model.named_parameters() if one.requires_grad}
    with store.writing(key):
        tiny_tokenizer().save_pretrained(folder := store.weights(key))
        if lora:
            save_adapter(model, trained, str(start), folder, store.shared)
        else:
            frozen = {name: one for name, one in model.state_dict().items() if name not in trained}
            save_in_shards(model, trained, frozen, folder, store.shared)
    return model(IDS).logits


def tensor_bytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("*.safetensors") if not file.is_symlink())


def assert_gives(model, logits):
    torch.testing.assert_close(model(IDS).logits, logits, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_frozen_tensors_are_stored_once_and_found_after_a_move(tmp_path, family):
    store, base = Store(tmp_path / "study"), base_in(tmp_path / "base", family)
    save(store, "sft", base, top=1)
    before = tensor_bytes(store.root)
    policy = save(store, "ppo", store.weights("sft"), top=1)
    reward = save(store, "reward", store.weights("sft"), top=1, head=True)
    block = 4 * sum(one.numel() for one in decoder_blocks(load_model(base))[-1].parameters())
    assert tensor_bytes(store.root) - before == pytest.approx(2 * block, rel=0.1)
    moved = Store(store.root.rename(tmp_path / "moved"))
    assert_gives(AutoModelForCausalLM.from_pretrained(moved.weights("ppo")), policy)
    assert_gives(AutoModelForSequenceClassification.from_pretrained(moved.weights("reward")), reward)
    assert not moved.damage()


@pytest.mark.parametrize("family", FAMILIES)
def test_an_adapter_trained_from_another_is_one_adapter_for_peft(tmp_path, family):
    store, base = Store(tmp_path / "study"), base_in(tmp_path / "base", family)
    save(store, "sft", base, top=2, lora=Lora(rank=2, alpha=3))
    policy = save(store, "ppo", store.weights("sft"), top=1, lora=Lora(rank=3))
    reward = save(store, "reward", store.weights("sft"), top=3, lora=Lora(rank=1), head=True)
    moved = Store(store.root.rename(tmp_path / "moved"))
    shutil.rmtree(moved.folder("sft"))
    assert_gives(AutoPeftModelForCausalLM.from_pretrained(moved.weights("ppo")), policy)
    assert_gives(load_model(moved.weights("ppo")), policy)
    assert load_model(moved.weights("ppo")).state_dict().keys() == load_model(base).state_dict().keys()
    assert_gives(
        AutoPeftModelForSequenceClassification.from_pretrained(moved.weights("reward"), num_labels=1), reward
    )
    assert_gives(load_model(moved.weights("reward"), AutoModelForSequenceClassification), reward)


def test_an_adapter_on_another_trainers_adapter_is_saved_whole(tmp_path):
    store = Store(tmp_path / "study")
    save(store, "theirs", base_in(tmp_path / "base"), top=2, lora=Lora(rank=2))
    (store.weights("theirs") / "adapted_config.json").unlink()
    policy = save(store, "ppo", store.weights("theirs"), top=1, lora=Lora(rank=2))
    assert_gives(AutoModelForCausalLM.from_pretrained(store.weights("ppo")), policy)


@pytest.fixture
def study(tmp_path):
    """Adapters on a model of the study, which itself has frozen tensors."""
    store = Store(tmp_path / "study")
    save(store, "sft", base_in(tmp_path / "base"), top=1)
    return store, save(store, "ppo", store.weights("sft"), top=3, lora=Lora(rank=2))


def test_an_adapter_finds_a_base_that_moved_with_it_and_costs_no_more_for_that(study, tmp_path):
    store, logits = study
    moved = Store(store.root.rename(tmp_path / "moved"))
    folder = moved.weights("ppo")
    assert_gives(AutoModelForCausalLM.from_pretrained(folder), logits)
    assert_gives(load_model(folder), logits)
    assert sum(file.lstat().st_size for file in folder.iterdir()) < 2 * tensor_bytes(folder)
    assert (moved.bases("ppo"), moved.dependants({"sft"})) == ({"sft"}, {"ppo"})


def test_a_copy_without_the_links_gets_them_back(study):
    store, logits = study
    for file in filter(lambda file: file.is_symlink(), list(store.root.rglob("*"))):
        file.unlink()
    assert not store.damage()
    assert_gives(load_model(store.fetch(str(store.weights("ppo")))), logits)


def test_frozen_tensors_go_with_the_last_model_that_has_them_and_their_loss_is_damage(study):
    store, _ = study
    store.drop_unshared()
    assert not store.damage()
    next(store.shared.glob("*.safetensors")).write_bytes(b"")
    assert store.damage().keys() == {"sft", "ppo"}
    for key in ("sft", "ppo"):
        store.remove(store.weights(key))
    store.drop_unshared()
    assert not tensor_bytes(store.root) and not store.damage()


@pytest.mark.parametrize("listed", [{"a": "../../../secret"}, {"../a": "b"}, {"a": "/etc/hosts"}])
def test_a_link_may_not_leave_its_study(tmp_path, listed):
    (folder := tmp_path / "steps/key/model").mkdir(parents=True)
    (folder / LINKS).write_text(json.dumps(listed))
    with pytest.raises(InputError, match="outside its study"):
        links(folder)


@pytest.mark.parametrize("lora", [None, Lora(rank=2)])
def test_a_series_is_measured_on_one_loaded_base_with_the_same_readings(tmp_path, lora):
    store, pairs = Store(tmp_path / "study"), [("Once upon", " a time")]
    bases = [base_in(tmp_path / name) for name in ("one", "other")]
    models, readings = [], []
    for key, base in zip("abc", (bases[0], *bases), strict=True):
        save(store, key, base, top=1, lora=lora)
        scorer = warm_scorer(str(store.weights(key)), "auto")
        models.append(scorer.model)
        readings += scorer.loglikelihood(pairs)
    assert models[0] is models[1] is not models[2]
    assert readings == [Scorer.from_pretrained(store.weights(key)).loglikelihood(pairs)[0] for key in "abc"]
    assert len(set(readings)) == 3
