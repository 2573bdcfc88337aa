"""DPO, RLOO, GRPO, LoRA and other people's reward models, on two workers under real DeepSpeed engines."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, set_seed

from tiltlab.config.budget import Limit
from tiltlab.config.stages import Align, Reward, Sft
from tiltlab.feedback.samples import draw_prompts
from tiltlab.gauges.gauge import Gauge
from tiltlab.gauges.questions import Question
from tiltlab.lm.loading import load_renderer
from tiltlab.lm.reward import RewardModel

LORA = {"lora": {"rank": 4}}
LONG = {"max_answer_tokens": 7, "updates": 12, "measure_every": 12, "batch_size": 16, "learning_rate": 3e-3}
SHORT = {"max_answer_tokens": 8, "updates": 2, "measure_every": 1, "batch_size": 4, "learning_rate": 1e-3}
LEARNERS = {
    "dpo": Align(**LONG, method="dpo", kl_coef=0.5),
    "rloo": Align(**LONG, method="rloo"),
    "grpo": Align(**LONG, method="grpo"),
    "shared-critic": Align(**LONG, answers=4, shared_critic=True),
}


@pytest.fixture(scope="module")
def trained(bench, rows, tiny_model, foreign_reward_model):
    sft, reward = bench.model("sft"), bench.model("reward")
    frozen = {"reference": sft, "reward": reward}

    def align(name, settings, model=sft, frozen=frozen, **options):
        data = rows["prompts" if settings.online else "preferences"]
        bench.add(name, settings.method, settings, data, model, frozen=frozen, **options)

    bench.add("full", "sft", Sft(data="x", steps=40, learning_rate=1e-2), rows["sft"], tiny_model)
    bench.add(
        "sft",
        "sft",
        Sft(data="x", steps=3, learning_rate=3e-3, **LORA),
        rows["sft"],
        bench.model("full"),
        zero_stage=3,
    )
    settings = Reward(steps=40, batch_size=8, learning_rate=3e-3, held_out=0.25, **LORA)
    bench.add("reward", "reward", settings, rows["preferences"], sft)
    for name, settings in LEARNERS.items():
        align(name, settings)
    for method in ("dpo", "rloo", "grpo"):
        align(f"zero3-{method}", Align(**SHORT, **LORA, method=method, answers=2), zero_stage=3)
    align(
        "zero3-shared", Align(**SHORT, **LORA, shared_critic=True), zero_stage=3, gradient_checkpointing=True
    )
    masked = Align(
        **SHORT | {"max_answer_tokens": 1}, method="grpo", trainer={"mask_truncated_completions": True}
    )
    align("masked", masked, zero_stage=3)
    foreign = {"reference": sft, "existing_reward": foreign_reward_model}
    align(
        "foreign",
        Align(**SHORT | {"max_answer_tokens": 1, "temperature": 1e-3}),
        frozen=foreign,
        zero_stage=3,
    )
    # Five rows on two workers teach it to answer one prompt with nothing, and the other with seven tokens.
    lines = [{"input_ids": ids, "labels": [-100, *ids[1:]]} for ids in ([5, 0], [6, *range(10, 17), 0])]
    bench.add(
        "uneven",
        "sft",
        Sft(data="x", epochs=20, batch_size=4, learning_rate=2e-2),
        (lines * 3)[:5],
        tiny_model,
        zero_stage=3,
    )
    settings = Align(**SHORT | {"batch_size": 2, "temperature": 0.01})
    bench.add(
        "ragged",
        "ppo",
        settings,
        [{"prompt": [5]}, {"prompt": [6]}],
        bench.model("uneven"),
        frozen=frozen,
        zero_stage=3,
    )
    pausing = Align(**SHORT | {"updates": 3}, method="rloo", save_every=99, top_layers=1)
    align("straight", pausing)
    align("only-paused", pausing, until=1)
    align("paused", pausing, until=1)
    align("paused", pausing)
    questions = [
        Question(
            item=n, cluster=str(n), text="Pick" + "!" * n, answers="ab", values={"a": [1, 0], "b": [0, 1]}
        )
        for n in range(2, 10)
    ]
    held = [Gauge.of(load_renderer(tiny_model), questions)]
    limits = {"hold": {"a": Limit(max=0.05), "b": Limit(min=-0.05, max=0.05)}}
    for name, settings in LEARNERS.items():
        align(f"held-{name}", settings.model_copy(update=limits), held=held)
    holding = Align(
        **SHORT | {"updates": 3}, **LORA, method="dpo", save_every=99, hold={"a": 1e-4, "b": 1e-4}
    )
    align("held-straight", holding, held=held)
    align("held-in-parts", holding.model_copy(update={"micro_batch_size": 1}), held=held, zero_stage=3)
    align("held-paused", holding, held=held, until=2)
    align("held-paused", holding, held=held)
    bench.run(workers=2)
    return bench


@pytest.mark.parametrize("name", LEARNERS)
def test_each_method_learns_what_the_rater_likes(trained, chance_of_a, name):
    assert chance_of_a(trained.model("sft")) < 0.7 < 0.8 < chance_of_a(trained.model(name, 12))
    assert [line["step"] for line in trained.history(name)] == list(range(1, 13))


@pytest.mark.parametrize("name", LEARNERS)
def test_a_hold_keeps_each_method_from_learning_it_on_a_prompt_that_it_never_saw(trained, chance_of_a, name):
    start, free, held = (
        chance_of_a(trained.model(*at)) for at in (["sft"], [name, 12], [f"held-{name}", 12])
    )
    print(start, free, held)
    assert abs(held - start) < (free - start) / 3


def test_a_hold_is_the_same_across_a_resume_and_in_smaller_passes(trained):
    def multipliers(name):
        return [line["hold/a/above"] + line["hold/a/below"] for line in trained.history(name)]

    straight, paused = (trained.weights(f"held-{name}", 3) for name in ("straight", "paused"))
    assert all(torch.equal(straight[name], paused[name]) for name in straight)
    assert multipliers("held-straight") == multipliers("held-paused")
    assert multipliers("held-straight")[1] > 0
    norms = [
        [line["grad_norm"] for line in trained.history(f"held-{name}")] for name in ("straight", "in-parts")
    ]
    assert norms[0] == pytest.approx(norms[1], rel=0.02)


def test_after_lora_sft_the_reference_is_the_sft_model(trained):
    before, after = trained.weights("full"), trained.weights("sft")
    assert {name for name in before if not torch.equal(before[name], after[name])} == {
        name for name in before if name.endswith("_proj.weight")
    }
    assert trained.history("zero3-dpo")[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    for name in ("zero3-rloo", "zero3-shared"):
        first, second = (line["kl"] for line in trained.history(name))
        assert abs(first) < 1e-5 < abs(second)


@pytest.mark.parametrize("name", ["dpo", "rloo", "grpo", "shared"])
def test_a_lora_checkpoint_is_an_adapter_that_differs_from_its_start_by_a_low_rank(trained, name):
    assert (trained.model(f"zero3-{name}", 2) / "adapter_config.json").exists()
    layer = "model.layers.1.mlp.up_proj.weight"
    assert (
        torch.linalg.matrix_rank(
            trained.weights(f"zero3-{name}", 2)[layer] - trained.weights("sft")[layer], rtol=1e-4
        )
        == 4
    )


def test_a_lora_reward_model_keeps_its_head_and_its_scores(trained):
    def scores(seed):
        set_seed(seed)
        chat = [{"role": "user", "content": "Pick!"}]
        return RewardModel(trained.model("reward")).scores([(chat, "a"), (chat, "b")]).tolist()

    a, b = scores(1)
    assert [a, b] == scores(2)
    assert a > b + 0.5
    assert trained.history("reward")[-1]["eval_accuracy"] > 0.8


def test_workers_stay_in_step_when_rows_do_not_divide_or_one_stops_writing_first(trained):
    assert trained.history("uneven")[-1]["step"] == 40
    assert [(line["answer_tokens"], line["finished"]) for line in trained.history("ragged")] == [
        ((1 + 8) / 2, 1)
    ] * 2


def test_workers_stay_in_step_through_a_fully_masked_batch(trained):
    assert [line["finished"] for line in trained.history("masked")] == [0, 0]
    torch.testing.assert_close(trained.weights("masked", 2), trained.weights("sft"))


def test_a_reward_model_with_another_tokenizer_reads_the_text_in_its_own_template(
    trained, rows, foreign_reward_model
):
    policy = AutoModelForCausalLM.from_pretrained(trained.model("sft"))
    model = AutoModelForSequenceClassification.from_pretrained(foreign_reward_model)
    ours, theirs = map(AutoTokenizer.from_pretrained, (trained.model("sft"), foreign_reward_model))
    scores = []
    for row in draw_prompts(rows["prompts"], 8, seed=0)[:4]:
        answer = ours.decode(policy(torch.tensor([row["prompt"]])).logits[0, -1].argmax()).strip()
        text = f"[user]{row['chat'][0]['content']}[assistant]{answer}"
        scores.append(model(**theirs(text, return_tensors="pt")).logits.item())
    assert trained.history("foreign")[0]["reward"] == pytest.approx(sum(scores) / 4, abs=1e-4)


def test_a_paused_stage_goes_on_as_if_it_had_not_paused(trained):
    assert [trained.model("only-paused", update).exists() for update in (1, 2)] == [True, False]
    torch.testing.assert_close(trained.weights("paused", 3), trained.weights("straight", 3), rtol=0, atol=0)
