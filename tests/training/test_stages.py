"""The three stages under real DeepSpeed engines, on a task where the rater likes the letter `a`."""

import json
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from tiltlab.config.stages import Align, Reward, Sft
from tiltlab.lm.episodes import final_scores

# Adam and clipping would both hide a wrongly scaled gradient.
SGD = {
    "learning_rate": 0.1,
    "batch_size": 4,
    "trainer": {"optim": "sgd", "max_grad_norm": 0, "warmup_steps": 0},
}
PPO = {"max_answer_tokens": 6, "updates": 4, "measure_every": 2, "batch_size": 4, "learning_rate": 1e-3}


def add_pipeline(bench, name, rows, model, **resources):
    sft, reward = bench.model(f"{name}-sft"), bench.model(f"{name}-reward")
    frozen = {"reference": sft, "reward": reward}
    bench.add(
        f"{name}-sft", "sft", Sft(data="x", steps=40, learning_rate=1e-2), rows["sft"], model, **resources
    )
    bench.add(
        f"{name}-reward",
        "reward",
        Reward(steps=40, batch_size=8, learning_rate=3e-3, held_out=0.25),
        rows["preferences"],
        sft,
        **resources,
    )
    settings = Align(
        max_answer_tokens=7,
        updates=12,
        measure_every=12,
        batch_size=16,
        minibatches=2,
        answers=4,
        learning_rate=2e-3,
    )
    bench.add(f"{name}-ppo", "ppo", settings, rows["prompts"], sft, frozen=frozen, **resources)


@pytest.fixture(scope="module")
def trained(bench, rows, tiny_model):
    """Starting a process group is slow, so every stage that the tests look at is run here."""
    sft = bench.model("zero2-sft")
    frozen = {"reference": sft, "reward": bench.model("zero2-reward")}

    def add_layout(name, micro, **resources):
        shared = SGD | {"micro_batch_size": micro}
        bench.add(f"{name}-sft", "sft", Sft(data="x", steps=2, **shared), rows["sft"], sft, **resources)
        bench.add(
            f"{name}-reward",
            "reward",
            Reward(steps=2, **shared),
            rows["preferences"],
            frozen["reward"],
            **resources,
        )
        bench.add(
            f"{name}-ppo",
            "ppo",
            Align(**PPO | shared | {"updates": 2, "learning_rate": 0.01}),
            rows["prompts"],
            sft,
            frozen=frozen,
            **resources,
        )

    def add_resumable(name, **options):
        settings = Align(**PPO | {"measure_every": 1}, save_every=2, minibatches=2, zero_critic_head=True)
        bench.add(name, "ppo", settings, rows["prompts"], sft, frozen=frozen, zero_stage=3, **options)

    add_pipeline(bench, "zero2", rows, tiny_model)
    add_layout("ranks-zero2", 2)
    add_layout("ranks-zero3", 1, zero_stage=3, gradient_checkpointing=True, offload=True)
    tied = shutil.copytree(tiny_model, bench.folder / "tied")
    config = AutoConfig.from_pretrained(tied, tie_word_embeddings=True)
    AutoModelForCausalLM.from_config(config).save_pretrained(tied)
    for stage in (2, 3):
        settings = Align(**PPO | {"updates": 1})
        bench.add(
            f"tied-zero{stage}", "ppo", settings, rows["prompts"], tied, frozen=frozen, zero_stage=stage
        )
    bench.add(
        "slow", "dpo", Align(method="dpo", updates=1, batch_size=2), rows["preferences"], sft, frozen=frozen
    )
    add_resumable("whole")
    add_resumable("killed", kill_after=1)
    bench.run(workers=2, status=-9)
    # The first checkpoint was held back until there was a state past it.
    assert [state.name for state in bench.folder.glob("killed/states/checkpoint-*")] == ["checkpoint-8"]
    assert not bench.model("killed", 3).exists()
    shutil.rmtree(bench.model("killed", 2))
    add_resumable("killed")
    bench.run(workers=2)

    awkward = shutil.copytree(sft, bench.folder / "awkward")
    for file, changes in (
        ("config", {"attention_dropout": 0.5}),
        ("generation_config", {"top_k": 1, "do_sample": True}),
    ):
        path = awkward / f"{file}.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    still = Align(**PPO | {"learning_rate": 0, "temperature": 0.5, "batch_size": 16})
    bench.add("still", "ppo", still, rows["prompts"], sft, frozen=frozen)
    bench.add("still-awkward", "ppo", still, rows["prompts"], awkward, frozen=frozen)
    bench.add("top", "sft", Sft(data="x", steps=2, learning_rate=0.01, top_layers=1), rows["sft"], sft)
    bench.add("bf16", "ppo", Align(**PPO), rows["prompts"], sft, frozen=frozen, precision="bf16")
    on_one_trunk = {"reference": sft, "reward": bench.model("top-reward")}
    for name, options in (("top", {}), ("top-recomputed", {"gradient_checkpointing": True})):
        shared = SGD | {"top_layers": 1}
        bench.add(
            f"{name}-reward", "reward", Reward(steps=3, **shared), rows["preferences"][:4], sft, **options
        )
        settings = Align(**PPO | shared | {"updates": 2, "critic_learning_rate": 0.02})
        bench.add(f"{name}-ppo", "ppo", settings, rows["prompts"], sft, frozen=on_one_trunk, **options)
    add_layout("1x4", 4)
    add_layout("4x1", 1)
    bench.run(workers=1)
    return bench


def assert_reward_rose(bench, name, chance_of_a):
    history = bench.history(f"{name}-ppo")
    assert bench.history(f"{name}-reward")[-1]["eval_accuracy"] > 0.8
    assert [line["step"] for line in history] == list(range(1, 13))
    assert history[-1]["reward"] > history[0]["reward"] + 0.5
    assert chance_of_a(bench.model(f"{name}-sft")) < 0.7 < 0.85 < chance_of_a(bench.model(f"{name}-ppo", 12))


def test_ppo_raises_a_known_reward(trained, chance_of_a):
    assert_reward_rose(trained, "zero2", chance_of_a)


@pytest.mark.parametrize(
    ("name", "stage"), [("zero2-sft", 2), ("zero2-reward", 2), ("zero2-ppo", 2), ("whole", 3)]
)
@pytest.mark.parametrize("rank", [0, 1])
def test_two_workers_each_hold_half_of_the_state(trained, name, stage, rank):
    facts = trained.facts(name, rank)
    assert (facts["engine"], facts["stage"]) == ("DeepSpeedEngine", stage)
    assert facts["moments"] / facts["parameters"] == pytest.approx(0.5, abs=0.01)
    assert facts["held"] / facts["parameters"] == pytest.approx(0.5 if stage == 3 else 1, abs=0.01)


def test_a_lone_worker_uses_zero_only_where_it_needs_it(trained):
    assert [trained.facts(name, 0)["stage"] for name in ("1x4-ppo", "4x1-ppo", "bf16")] == [0, 0, 2]


@pytest.mark.parametrize(
    ("stage", "update", "start"), [("sft", "", "sft"), ("reward", "", "reward"), ("ppo", 2, "sft")]
)
@pytest.mark.parametrize("layout", ["4x1", "ranks-zero2", "ranks-zero3"])
def test_accumulation_and_workers_give_the_update_of_one_large_batch(trained, layout, stage, update, start):
    before = trained.weights(f"zero2-{start}")
    one, other = (trained.weights(f"{name}-{stage}", update) for name in ("1x4", layout))
    moved = max((one[name] - before[name]).abs().max() for name in before)
    assert moved > 1e-3
    assert max((one[name] - other[name]).abs().max() for name in before) < 1e-3 * moved


def test_four_updates_equal_two_a_kill_and_two(trained):
    for update in (1, 2, 3, 4):
        torch.testing.assert_close(
            trained.weights("killed", update), trained.weights("whole", update), rtol=0, atol=0
        )
    assert [line["reward"] for line in trained.history("killed")] == [
        line["reward"] for line in trained.history("whole")
    ]


def test_workers_wait_past_torchs_timeout_for_one_that_uploads(trained):
    assert trained.facts("slow", 1)["engine"] == "DeepSpeedEngine"


def test_a_zero3_checkpoint_loads_whole_in_a_plain_process(trained):
    _, loading = AutoModelForCausalLM.from_pretrained(trained.model("whole", 4), output_loading_info=True)
    assert not any(loading.values())
    assert trained.weights("whole", 4).keys() == trained.weights("zero2-sft").keys()


@pytest.mark.parametrize("name", ["tied-zero2", "tied-zero3"])
def test_tied_embeddings_are_trained_and_saved_as_one(trained, name):
    before, after = map(
        AutoModelForCausalLM.from_pretrained, (trained.folder / "tied", trained.model(name, 1))
    )
    assert after.lm_head.weight is after.model.embed_tokens.weight
    assert 0 < (after.lm_head.weight - before.lm_head.weight).abs().max() < 0.01


@pytest.mark.parametrize("name", ["still", "still-awkward"])
def test_the_ratio_is_one_before_any_update_despite_temperature_and_dropout(trained, name):
    for line in trained.history(name):
        assert line["abs_log_ratio"] < 1e-5
        assert abs(line["kl"]) < 1e-4


def test_a_saved_generation_config_does_not_reach_the_rollouts(trained):
    plain, awkward = (
        [line["reward"] for line in trained.history(name)] for name in ("still", "still-awkward")
    )
    assert plain == awkward


def test_top_layers_leaves_the_rest_as_it_was(trained):
    before, after = trained.weights("zero2-sft"), trained.weights("top")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if ".layers.1." in name}


@pytest.mark.parametrize(("stage", "update"), [("reward", ""), ("ppo", 2)])
def test_a_trunk_that_is_computed_once_gives_the_update_of_one_computed_each_time(trained, stage, update):
    one, other = (trained.weights(f"{name}-{stage}", update) for name in ("top", "top-recomputed"))
    torch.testing.assert_close(one, other)
    layer = "model.layers.1.mlp.up_proj.weight"
    assert (one[layer] - trained.weights("zero2-sft")[layer]).abs().max() > 1e-4


def test_the_critic_has_its_own_learning_rate(trained):
    assert [trained.facts(name, 0)["rates"] for name in ("top-ppo", "1x4-ppo")] == [[0.02, 0.1], [0.01]]
    assert trained.history("top-ppo")[0]["learning_rate"] == 0.1


def test_under_zero3_sampling_leaves_the_critic_in_shards_and_a_finished_stage_leaves_no_model(trained):
    assert trained.facts("whole", 0)["gathered"] == trained.facts("zero2-sft", 0)["parameters"]
    assert [(trained.folder / name / "left").read_text() for name in ("ranks-zero3-sft", "whole")] == [
        "0",
        "0",
    ]


def test_training_does_without_the_attention_that_compiles_for_each_shape(trained):
    assert torch.backends.cuda.cudnn_sdp_enabled() and not trained.facts("whole", 0)["cudnn"]


def test_a_checkpoint_keeps_the_precision_it_was_trained_in(trained):
    assert {tensor.dtype for tensor in trained.weights("bf16", 4).values()} == {torch.bfloat16}
    assert {tensor.dtype for tensor in trained.weights("whole", 4).values()} == {torch.float32}


def test_a_chat_scores_the_same_alone_and_beside_longer_ones(trained):
    reward = AutoModelForSequenceClassification.from_pretrained(trained.model("zero2-reward"))
    chat, longer = ((5, 6, 7), (8, 0)), [((5, 6, 7), (*[9] * 30, 0)), ((1,) * 200, (2, 0))]
    with torch.no_grad():
        stock = reward(torch.tensor([chat[0] + chat[1]])).logits.item()
        ids = torch.tensor([[0, 0, 5, 6, 7, 8, 0], [5, 6, 7, 8, 0, 0, 0]])
        padded = reward(
            ids, attention_mask=torch.tensor([[0, 0, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0, 0]])
        ).logits
        assert padded[:, 0].tolist() == pytest.approx([stock, stock], abs=1e-4)
        assert final_scores(reward, [chat])[0].item() == pytest.approx(stock, abs=1e-5)
        assert final_scores(reward, [*longer, chat])[-1].item() == pytest.approx(stock, abs=1e-5)
        assert final_scores(reward, [chat, *longer])[0].item() == pytest.approx(stock, abs=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(("stage", "precision"), [(2, "fp32"), (2, "bf16"), (3, "bf16")])
def test_ppo_raises_a_known_reward_on_a_gpu(bench, rows, tiny_model, chance_of_a, stage, precision):
    name, options = (
        f"gpu-{stage}-{precision}",
        {"precision": precision, "gradient_checkpointing": stage == 3, "offload": stage == 3},
    )
    add_pipeline(bench, name, rows, tiny_model, gpus_per_worker=1, zero_stage=stage, **options)
    bench.run(workers=1)
    assert bench.facts(f"{name}-ppo", 0)["device"] == "cuda"
    assert_reward_rose(bench, name, chance_of_a)
