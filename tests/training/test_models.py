"""Chat models, mixtures, adapters and runs that go wrong, under real DeepSpeed engines."""

import math
import re
import shutil
from importlib.util import find_spec

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tiltlab.config.stages import Align, Sft
from tiltlab.data.chat import as_chat
from tiltlab.data.training import Records
from tiltlab.feedback.verifier import Verifier
from tiltlab.lm.loading import load_model, load_renderer
from tiltlab.lm.tiny import tiny_tokenizer
from tiltlab.training.encoding import encode

ONLINE = ("ppo", "rloo", "grpo")
SHORT = {"max_answer_tokens": 4, "updates": 1, "measure_every": 1, "batch_size": 4, "answers": 2, "epochs": 1}
CHECK = """
def low(completion_ids, limit, **_):
    return [most and ids[0] < most for ids, most in zip(completion_ids, limit)]
"""
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role[0] + turn.content }}<|turn|>{% endfor %}"
    "{% if add_generation_prompt %}a{% endif %}"
)


def random_model(name, **options):
    sizes = {"vocab_size": 258, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    torch.manual_seed(0)
    tokens = {"bos_token_id": None, "eos_token_id": 0, "pad_token_id": None}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **sizes, **heads, **tokens, **options))


@pytest.fixture(scope="module")
def trained(bench, rows, tiny_model, foreign_reward_model):
    chatty, mixture, adapter = (bench.folder / name for name in ("chatty", "mixture", "adapter"))
    tokenizer = tiny_tokenizer()
    random_model("mixtral", num_local_experts=2).save_pretrained(mixture)
    tokenizer.save_pretrained(mixture)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|turn|>"]})
    tokenizer.chat_template = TEMPLATE
    random_model("llama", tie_word_embeddings=True).save_pretrained(chatty)
    tokenizer.save_pretrained(chatty)
    tuned = get_peft_model(
        AutoModelForCausalLM.from_pretrained(tiny_model),
        LoraConfig(target_modules=["v_proj"], init_lora_weights=False),
    )
    tuned.save_pretrained(adapter)
    tuned.merge_and_unload().save_pretrained(shutil.copytree(tiny_model, bench.folder / "merged"))

    def encoded(model, kind, records):
        return encode(load_renderer(model), kind, Records(records, {}), 999, "", kind == "prompts").records

    taught = encoded(
        chatty, "sft", [{"messages": [*as_chat("Hi"), {"role": "assistant", "content": "ok"}]}] * 2
    )
    bench.add("chat", "sft", Sft(data="x", steps=25, batch_size=2, learning_rate=2e-2), taught, chatty)
    settings = Sft(data="x", steps=3, batch_size=2, learning_rate=1e-2, lora={"rank": 2})
    bench.add("experts", "sft", settings, rows["sft"], mixture, zero_stage=3)
    bench.add(
        "adapted",
        "sft",
        Sft(data="x", steps=1, batch_size=2, learning_rate=0),
        rows["sft"],
        adapter,
        zero_stage=3,
    )

    foreign = {"reference": tiny_model, "existing_reward": foreign_reward_model}
    prompts = encoded(tiny_model, "prompts", [{"prompt": as_chat(text)} for text in ("Pick", "x" * 99)])
    for method in ONLINE:
        bench.add(
            f"long-{method}", method, Align(**SHORT, method=method), prompts, tiny_model, frozen=foreign
        )
    for loss in ("dr_grpo", "bnpo"):
        settings = Align(**SHORT, method="grpo", trainer={"loss_type": loss})
        bench.add(loss, "grpo", settings, rows["prompts"], tiny_model, frozen=foreign)
    bench.add("all-long", "ppo", Align(**SHORT), prompts[1:], tiny_model, frozen=foreign, fails=True)
    for method in ONLINE:
        settings = Align(**SHORT | {"updates": 9}, method=method, learning_rate=1e30)
        bench.add(f"wild-{method}", method, settings, rows["prompts"], tiny_model, frozen=foreign, fails=True)
    (bench.folder / "check.py").write_text(CHECK)
    tasks = [prompts[0] | {"given": {"prompts": "Pick", "limit": limit}} for limit in (128, None)]
    verifier = Verifier((f"{bench.folder / 'check.py'}:low",), (), ("limit", "prompts"))
    for method in ONLINE:
        longer = {"updates": 5, "measure_every": 5, "batch_size": 32, "answers": 8, "max_answer_tokens": 1}
        settings = Align(**SHORT | longer, method=method, learning_rate=3e-2, kl_coef=0)
        bench.add(
            f"checked-{method}",
            method,
            settings,
            tasks,
            tiny_model,
            frozen={"reference": tiny_model},
            verifier=verifier,
        )
    if find_spec("bitsandbytes"):
        for quantize in (False, True):
            lora = {"rank": 2, "quantize": quantize}
            settings = Align(**SHORT | {"updates": 2}, learning_rate=1e-2, lora=lora)
            bench.add(
                f"4-bit-{quantize}",
                "ppo",
                settings,
                rows["prompts"],
                adapter,
                frozen=foreign | {"reference": adapter},
                precision="bf16",
            )
    bench.run(workers=1)
    return bench


def test_plain_generate_on_a_checkpoint_stops_where_training_did(trained):
    tokenizer = AutoTokenizer.from_pretrained(trained.model("chat"))
    prompt = tokenizer.apply_chat_template(as_chat("Hi"), add_generation_prompt=True, return_tensors="pt")
    [ids] = AutoModelForCausalLM.from_pretrained(trained.model("chat")).generate(**prompt, max_new_tokens=30)
    assert tokenizer.decode(ids) == "uHi<|turn|>aok<|turn|>"


def test_lora_trains_the_experts_of_a_mixture(trained):
    before, after = (
        load_model(folder).model.layers[0].mlp.experts
        for folder in (trained.folder / "mixture", trained.model("experts"))
    )
    for name in ("gate_up_proj", "down_proj"):
        assert torch.linalg.matrix_rank(getattr(after, name) - getattr(before, name), rtol=1e-3).tolist() == [
            2,
            2,
        ]


def test_training_starts_from_an_adapter_merged_into_its_base(trained):
    ours, pefts = (
        AutoModelForCausalLM.from_pretrained(folder).state_dict()
        for folder in (trained.model("adapted"), trained.folder / "merged")
    )
    torch.testing.assert_close(ours, pefts)


@pytest.mark.parametrize("method", ONLINE)
def test_an_exchange_beyond_the_reward_models_context_is_left_out_and_counted(trained, method):
    [line] = trained.history(f"long-{method}")
    assert line["unscored"] == 0.5
    assert math.isfinite(line["reward"])
    assert line["reward"] == pytest.approx(trained.history("long-ppo")[0]["reward"])
    assert 0 < line["grad_norm"] < math.inf


@pytest.mark.parametrize("method", ONLINE)
def test_a_reward_function_trains_the_policy_without_a_reward_model(trained, rows, tiny_model, method):
    before, after = (
        load_model(model)(torch.tensor([rows["prompts"][0]["prompt"]])).logits[0, -1].softmax(-1)[:128].sum()
        for model in (tiny_model, trained.model(f"checked-{method}", 5))
    )
    assert after > before + 0.05
    assert {line["unscored"] for line in trained.history(f"checked-{method}")} == {0.5}


def test_qlora_holds_fewer_weights_and_starts_at_no_distance_from_its_reference(trained):
    pytest.importorskip("bitsandbytes")
    whole, small = (trained.facts(f"4-bit-{quantize}", 0)["parameters"] for quantize in (False, True))
    blocks = load_model(trained.folder / "merged").model.layers
    linear = sum(weight.numel() for weight in blocks.parameters() if weight.ndim == 2)
    assert whole - small == linear  # Two to a byte, in the policy and in the critic.
    first, second = (abs(line["kl"]) for line in trained.history("4-bit-True"))
    assert first < 0.02 < second
    assert all(
        weight.is_floating_point() for weight in load_model(trained.model("4-bit-True", 2)).parameters()
    )


def test_a_rollout_without_any_score_ends_the_stage(trained):
    assert "beyond the reward model's 96 tokens" in trained.error("all-long")


def test_dr_grpo_divides_by_the_longest_answer_allowed(trained):
    """`bnpo` divides by the tokens written, which is the same where every answer is that long."""
    [ours], [peer] = map(trained.history, ("dr_grpo", "bnpo"))
    assert ours["answer_tokens"] == 4
    assert 0 < ours["grad_norm"] == pytest.approx(peer["grad_norm"])


@pytest.mark.parametrize("method", ONLINE)
def test_a_run_that_diverges_names_the_update_and_keeps_the_checkpoints_before_it(trained, method):
    update = int(
        re.fullmatch(
            r"Diverged at update (\d+)\. .* Lower the learning rate\.", trained.error(f"wild-{method}")
        )[1]
    )
    assert 1 <= update <= 3
    assert all(trained.model(f"wild-{method}", before).exists() for before in range(1, update))
