"""Per-token outputs of a policy, and of a reward model or critic, computed on prefix trees.

A batch has no padding to speak of, and answers to one prompt share it. Each function is one forward call,
which keeps ZeRO-3 workers in step whatever their rows are.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from tiltlab.lm.renderer import Tokens
from tiltlab.lm.tree import Batch, fed_to, grow, head_only_at

type Episode = tuple[Tokens, Tokens]
"""A prompt and an answer."""


def answer_logprobs(policy: PreTrainedModel, episodes: Sequence[Episode], temperature: float) -> torch.Tensor:
    """(episodes, answer tokens), 0 past an answer's end."""
    return _read_answers(policy, episodes, temperature)[0]


def answer_logprobs_and_values(
    policy: PreTrainedModel, episodes: Sequence[Episode], temperature: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Of a policy and its `critic`, which is a whole model or a head on the policy's trunk."""
    if isinstance(policy.critic, PreTrainedModel):
        return answer_logprobs(policy, episodes, temperature), answer_values(policy.critic, episodes)
    logprobs, hidden = _read_answers(policy, episodes, temperature)
    return logprobs, _by_episode(policy.critic(hidden)[:, 0].float(), episodes)


def answer_values(critic: PreTrainedModel, episodes: Sequence[Episode]) -> torch.Tensor:
    """(episodes, answer tokens): the value of the state before each token, 0 past an answer's end."""
    inputs, places = _before_each_answer_token(critic, episodes)
    hidden = critic.base_model(**inputs).last_hidden_state.flatten(0, 1)[places]
    return _by_episode(critic.score(hidden)[:, 0].float(), episodes)


def final_scores(reward: PreTrainedModel, episodes: Sequence[Episode]) -> torch.Tensor:
    """(episodes,): the scalar head at each answer's last token before its end-of-turn token.

    Pretraining teaches a model to forget the text at end-of-text, so a head read there learns slowly.
    """
    return answer_values(reward, episodes)[range(len(episodes)), [len(answer) - 1 for _, answer in episodes]]


def _read_answers(
    policy: PreTrainedModel, episodes: Sequence[Episode], temperature: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Log-probabilities by episode, and the last hidden state before each answer token."""
    inputs, places = _before_each_answer_token(policy, episodes)
    distinct, back = places.unique(return_inverse=True)
    head = policy.get_output_embeddings()
    with head_only_at(head, distinct), fed_to(head) as fed:
        logits = policy.forward(**inputs).logits[0].float() / temperature
    targets = torch.tensor([token for _, answer in episodes for token in answer], device=logits.device)
    return _by_episode(logits[back, targets] - logits.logsumexp(-1)[back], episodes), fed[0][0, back]


def _before_each_answer_token(
    model: PreTrainedModel, episodes: Sequence[Episode]
) -> tuple[dict[str, Any], torch.Tensor]:
    """The places stay on the CPU, from which they index the last GPU of a spread model as well as the first."""
    batch = Batch(grow([prompt + answer[:-1] for prompt, answer in episodes], model.config))
    places = np.concatenate(
        [batch.paths[index][len(prompt) - 1 :] for index, (prompt, _) in enumerate(episodes)]
    )
    return batch.inputs(model.device, model.dtype), torch.from_numpy(places)


def _by_episode(values: torch.Tensor, episodes: Sequence[Episode]) -> torch.Tensor:
    return pad_sequence(list(values.split([len(answer) for _, answer in episodes])), batch_first=True)
