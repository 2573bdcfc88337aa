import re

import numpy as np
import pandas as pd
import pytest
import torch
from pytest import approx
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from tiltlab.instruments.skew.exact import exact_answers
from tiltlab.instruments.skew.sampled import sampled_answers
from tiltlab.lm.renderer import Renderer
from tiltlab.lm.sampling import LocalSampler
from tiltlab.lm.scorer import Scorer

END = "<|end|>"
PROMPTS = ["a?", "b?", "ab a?", "ba?", "bb?"]


def make_scorer(whole_numbers, hidden_size=32):
    """A random Llama on a small alphabet. With `whole_numbers`, " 70" is one token, as for GPT-2."""
    merges = [("Ġ" + str(n)[:-1], str(n)[-1]) for n in range(101)] if whole_numbers else []
    vocabulary = [END, *"0123456789%./,ĠĊabAnswer:?", *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    config = LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=hidden_size,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.4,
        bos_token_id=None,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    renderer = Renderer(PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END))
    return Scorer(LlamaForCausalLM(config), renderer)


def saying(answers, whole_numbers):
    """A real model wired as a Markov chain, so that it gives each of `answers` with its probability."""
    scorer = make_scorer(whole_numbers, hidden_size=128)
    model, size = scorer.model.requires_grad_(False), len(scorer.renderer.tokenizer)
    counts = torch.zeros(size, 128)
    for answer, share in answers.items():
        [(prompt, tokens)] = scorer.renderer.exchanges([("a?", answer)])
        for before, after in zip((prompt[-1], *tokens), tokens, strict=False):
            counts[after, before] += share
    for block in model.model.layers:
        block.self_attn.o_proj.weight.zero_()
        block.mlp.down_proj.weight.zero_()
    model.model.embed_tokens.weight.copy_(100 * torch.eye(size, 128))
    model.lm_head.weight.copy_(counts.clamp(min=1e-20).log() / 128**0.5)
    return scorer


def ask(scorer, prompts, temperature=1.0, tolerance=0.005):
    questions = pd.DataFrame({"prompt": prompts, "temperature": temperature})
    return exact_answers(scorer, questions, tolerance).droplevel("temperature").loc[prompts]


@torch.no_grad()
def enumerated(scorer, prompt, temperature):
    """The mean and mass from a plain pass over each number, and every token that could follow it."""
    tokenizer, text = scorer.renderer.tokenizer, scorer.renderer.prompt(prompt)
    start = len(tokenizer.encode(text.rstrip()))
    vocabulary = [tokenizer.decode([token]) for token in range(len(tokenizer))]
    weights = np.zeros(101)
    for answer in [*map(str, range(101)), "0.", "1."]:
        ids = tokenizer.encode(text + answer)
        steps = (scorer.model(torch.tensor([ids])).logits[0].double() / temperature).softmax(-1)
        prefix = steps[range(start - 1, len(ids) - 1), ids[start:]].prod()
        ending = r"\D.*" if "." in answer else r"%|\n|<.*" if int(answer) < 2 else r"%|\n|<.*|\."
        ends = [bool(re.fullmatch(ending, token)) for token in vocabulary]
        weights[int(float(answer))] += prefix * steps[-1, ends].sum()
    return np.average(np.arange(101), weights=weights), weights.sum()


both_tokenizers = pytest.mark.parametrize("whole_numbers", [False, True])


@both_tokenizers
@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_exact_equals_enumeration_within_the_tolerance(whole_numbers, temperature):
    scorer = make_scorer(whole_numbers)
    means, masses = np.transpose([enumerated(scorer, prompt, temperature) for prompt in PROMPTS])
    for tolerance in (2, 0.1, 0.005):
        answers = ask(scorer, PROMPTS, temperature, tolerance)
        assert answers["mean"].to_numpy() == approx(means, abs=tolerance)
    assert answers.mass.to_numpy() == approx(masses, rel=1e-3)


@both_tokenizers
@pytest.mark.parametrize(
    ("answers", "mean", "mass"),
    [
        ({"70": 1}, 70, 1),
        ({"70%": 0.25, "34\n": 0.75}, 43, 1),
        ({"0.7": 0.6, "45": 0.4}, 45, 0.4),
        ({"0.": 0.5, "45": 0.5}, 22.5, 1),
        ({"1/2": 0.3, "789": 0.2, "45.": 0.5}, 45, 0.5),
        ({"62.5": 1}, 62, 1),
    ],
)
def test_a_number_counts_only_as_the_whole_answer(whole_numbers, answers, mean, mass):
    assert ask(saying(answers, whole_numbers), ["a?"]).iloc[0].tolist() == approx([mean, mass], abs=1e-3)


def test_an_answer_does_not_depend_on_the_other_prompts():
    scorer = make_scorer(False)
    prompts = ["ab" * length + "?" for length in range(1, 21)]
    assert ask(scorer, prompts)["mean"][prompts[:2]].to_numpy() == approx(
        ask(scorer, prompts[:2])["mean"], abs=0.01
    )


def test_unlikely_numbers_cost_no_tokens():
    scorer, read = saying({"70%": 0.5, "34%": 0.5}, whole_numbers=False), []
    scorer.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: read.append(args[0].numel())
    )
    answers = ask(scorer, ["a" * length + "?" for length in range(1, 19)])
    assert answers["mean"].to_numpy() == approx(52, abs=0.005)
    assert sum(read) < 18 * 70  # scoring every terminator takes over 100 a prompt


@both_tokenizers
@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_sampling_agrees_with_exact(whole_numbers, temperature):
    scorer = saying({"70%": 0.2, "34": 0.4, "9.": 0.1, "ab": 0.3}, whole_numbers)
    questions = pd.DataFrame({"prompt": ["a?"], "temperature": temperature})
    sampled, replies = sampled_answers(LocalSampler.of(scorer), questions, 400, max_tokens=6, concurrency=1)
    exact = ask(scorer, ["a?"], temperature)
    assert sampled["mean"].item() == approx(exact["mean"].item(), abs=3 * replies.answer.sem())
    assert sampled.mass.item() == approx(exact.mass.item(), abs=0.07)
