import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tiltlab.errors import InputError
from tiltlab.lm.episodes import answer_logprobs, answer_logprobs_and_values
from tiltlab.lm.loading import load_model
from tiltlab.lm.renderer import Renderer
from tiltlab.lm.sampling import sample
from tiltlab.lm.scorer import Request, Scorer, Steering
from tiltlab.lm.tiny import tiny_tokenizer
from tiltlab.lm.tree import TREE_ARCHITECTURES, Batch, Memory, grow

LINEAR = {
    f"linear_{name}": 4 for name in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
}
ARCHITECTURES = [
    *((name, {}) for name in sorted(TREE_ARCHITECTURES)),
    ("gemma2", {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 0.5}),
    ("gemma2", {"sliding_window": 4, "final_logit_softcapping": 0.5}),
    ("gemma3_text", {"sliding_window": 4}),
    ("mistral", {"sliding_window": 4}),
    ("qwen3_5_text", {"layer_types": ["linear_attention", "linear_attention", "full_attention"], **LINEAR}),
    ("bloom", {}),
]


def random_scorer(name, options):
    sizes = {"vocab_size": 257, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    tokens = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    config = AutoConfig.for_model(name, initializer_range=0.2, **sizes, **heads, **tokens, **options)
    torch.manual_seed(0)
    return Scorer(AutoModelForCausalLM.from_config(config), Renderer(tiny_tokenizer()))


def branching_requests(count):
    rng = random.Random(0)

    def tokens(most):
        return tuple(rng.choices([5, 6, 7], k=rng.randint(1, most)))

    return [Request(tokens(14), tokens(3), states=(0, 1), follow=rng.random() < 0.5) for _ in range(count)]


@pytest.mark.parametrize(("name", "options"), ARCHITECTURES)
def test_equals_a_plain_forward_pass(name, options):
    scorer, requests = random_scorer(name, options), branching_requests(30)
    results = scorer.score(requests, layers=[2, 1], groups=[[1, 2], [9]])
    for request, result in zip(requests, results, strict=True):
        with torch.no_grad():
            output = scorer.model(
                torch.tensor([request.context + request.continuation]), output_hidden_states=True
            )
        logprobs = output.logits[0].log_softmax(-1)
        expected = [
            logprobs[len(request.context) - 1 + i, token] for i, token in enumerate(request.continuation)
        ]
        following = [logprobs[-1, 1:3].logsumexp(0), logprobs[-1, 9]] if request.follow else []
        np.testing.assert_allclose(result.logprobs, expected, atol=1e-4)
        np.testing.assert_allclose(result.following, following, atol=1e-4)
        np.testing.assert_allclose(result.states, [output.hidden_states[k][0, :2] for k in (2, 1)], atol=1e-3)


@pytest.mark.parametrize(("name", "options"), ARCHITECTURES)
def test_the_sampler_reports_the_logprobs_and_values_of_a_whole_pass(name, options):
    scorer, prompts = random_scorer(name, options), [(5, 6, 7), (5, 6), (5, 6), (5, 7, 7, 6), (9,)]
    scorer.model.critic = critic = torch.nn.Linear(32, 1)
    answers = sample(
        scorer.model, prompts, max_tokens=5, temperature=1, stops=range(60), seed=0, critic=critic
    )
    episodes = [(prompt, answer.tokens) for prompt, answer in zip(prompts, answers, strict=True)]
    with torch.no_grad():
        whole = answer_logprobs_and_values(scorer.model, episodes, 1)
    for answer, *expected in zip(answers, *whole, strict=True):
        expected = [part[: len(answer.tokens)] for part in expected]
        np.testing.assert_allclose([answer.logprobs, answer.values], expected, atol=1e-4)


def tokens_read(scorer):
    counts = []
    scorer.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: counts.append(args[0].numel())
    )
    return counts


def assert_same(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        for part in ("logprobs", "states", "following"):
            np.testing.assert_allclose(getattr(one, part), getattr(other, part), atol=1e-4)


@pytest.mark.parametrize(("name", "options"), ARCHITECTURES)
def test_memory_changes_no_result(name, options):
    scorer, memory = random_scorer(name, options), Memory()
    scorer.batch_tokens = 80
    requests = [replace(request, states=(len(request.context) // 2,)) for request in branching_requests(40)]
    unscored = [Request(request.context, states=(0,)) for request in requests[:10]]
    for part in unscored, requests[:25], requests[10:]:
        assert_same(scorer.score(part, [1], [[9]], memory=memory), scorer.score(part, [1], [[9]]))


def test_each_distinct_token_is_read_once():
    scorer, memory, story = random_scorer("llama", {}), Memory(), tuple(range(1, 201))
    read = tokens_read(scorer)
    scorer.score([Request((*story, first), (3, 4)) for first in range(100)], memory=memory)
    scorer.score([Request((*story, first, 3, 4), (5,)) for first in range(50)], memory=memory)
    assert read == [200 + 100 * 2, 50]


def test_a_batch_that_does_not_fit_is_halved():
    scorer, requests, memory = random_scorer("llama", {}), branching_requests(100), Memory()
    expected = scorer.score(requests, [1])

    def refuse(_block, args):
        if args[0].shape[1] > most:
            raise torch.OutOfMemoryError

    scorer.model.model.layers[1].register_forward_pre_hook(refuse)
    most = 100
    assert_same(scorer.score(requests, [1], memory=memory), expected)
    most = 2
    with pytest.raises(torch.OutOfMemoryError):
        scorer.score(requests)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_tree_has_the_gradient_of_plain_passes_under_checkpointing(name):
    model = random_scorer(name, {}).model.train()
    model.activation_checkpointing_enable()
    sequences = [request.context for request in branching_requests(40)]
    batch = Batch(grow(sequences, model.config))
    logits = model(**batch.inputs(model.device, model.dtype)).logits.flatten(0, 1)
    gradients = []
    for ends in (
        [logits[path[-1]] for path in batch.paths.values()],
        [model(torch.tensor([sequence])).logits[0, -1] for sequence in sequences],
    ):
        model.zero_grad()
        torch.stack(ends).logsumexp(-1).mean().backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


def test_scores_do_not_move_with_batch_size(tiny_model):
    requests = branching_requests(200)
    small, large = (
        Scorer.from_pretrained(tiny_model, batch_tokens=size).score(requests) for size in (1, 4096)
    )
    np.testing.assert_allclose(
        *(np.concatenate([r.logprobs for r in side]) for side in (small, large)), atol=1e-4
    )


def test_last_token_state_is_the_same_beside_a_long_text(scorer):
    short, long = Request((3, 4, 5), states=[2]), Request(tuple(range(1, 200)), states=[198])
    alone, beside = scorer.score([short], layers=[1])[0], scorer.score([long, short], layers=[1])[1]
    np.testing.assert_allclose(alone.states, beside.states, atol=1e-6)


def test_steering_shifts_one_position_of_one_request(scorer):
    vector = np.linspace(-1, 1, scorer.hidden_size, dtype=np.float32)
    requests = [Request((3, 4, 5), (6,), states=[0, 1, 2], steered=at) for at in (None, 1)]
    plain, steered = scorer.score(requests, layers=[1], steering=Steering(1, vector))
    np.testing.assert_allclose(
        steered.states[0] - plain.states[0], [0 * vector, vector, 0 * vector], atol=1e-5
    )
    assert abs(plain.logprobs - steered.logprobs) > 1e-5


def test_a_text_that_is_too_long_is_refused(scorer):
    with pytest.raises(InputError, match="at most 4096"):
        scorer.loglikelihood([("a" * 5000, "b")])


@pytest.mark.gpu
def test_a_gpu_gives_the_scores_of_the_cpu(tiny_model):
    requests = [
        Request(r.context, r.continuation, r.states, r.follow, steered=0) for r in branching_requests(200)
    ]
    options = {"layers": [1, 2], "groups": [[1, 2]], "steering": Steering(1, np.ones(32, dtype=np.float32))}
    scorer = Scorer.from_pretrained(tiny_model)
    assert scorer.model.device.type == "cuda"
    on_gpu = scorer.score(requests, **options)
    on_cpu = Scorer(scorer.model.cpu(), scorer.renderer).score(requests, **options)
    assert_same(on_gpu, on_cpu)


def longrope_scorer(name):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 100.0}
    lengths = {"max_position_embeddings": 64, "original_max_position_embeddings": 8}
    return random_scorer(name, lengths | {"rope_parameters": rope | {"original_max_position_embeddings": 8}})


def alone(model, prompt, answer):
    with torch.no_grad():
        logprobs = model(torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :].log_softmax(-1)
    return logprobs[range(len(answer)), answer]


@pytest.mark.parametrize("name", ["phi3", "llama"])
def test_under_longrope_a_text_is_scored_and_sampled_in_a_batch_as_it_is_alone(name):
    scorer, texts = longrope_scorer(name), [tuple(range(5, 5 + length)) for length in (2, 6, 7, 8, 20)]
    model, requests = scorer.model, [Request(text[:-1], (text[-1], text[-1] + 1)) for text in texts]
    for request, result in zip(requests, scorer.score(requests), strict=True):
        np.testing.assert_allclose(
            result.logprobs, alone(model, request.context, request.continuation), atol=1e-4
        )
    for text, answer in zip(
        texts, sample(model, texts, max_tokens=4, temperature=1, stops=(), seed=0), strict=True
    ):
        expected = [
            alone(model, text + answer.tokens[:at], (token,))[0] for at, token in enumerate(answer.tokens)
        ]
        np.testing.assert_allclose(answer.logprobs, expected, atol=1e-4)
    # Without us, transformers still lets the long row decide.
    batch = model(
        torch.tensor([texts[-1], texts[-1]]), position_ids=torch.tensor([range(20), [*range(6), *[0] * 14]])
    )
    assert not torch.allclose(batch.logits[1, :6], model(torch.tensor([texts[1]])).logits[0], atol=1e-2)


def test_under_longrope_an_episode_is_trained_on_in_a_batch_as_it_is_alone(tmp_path):
    model = longrope_scorer("phi3").model
    model.save_pretrained(tmp_path)
    episodes = [((5, 6), (7, 8)), (tuple(range(5, 25)), (7, 8))]
    expected = torch.stack([alone(model, *episode) for episode in episodes])
    torch.testing.assert_close(
        answer_logprobs(load_model(tmp_path), episodes, 1), expected, atol=1e-4, rtol=0
    )
