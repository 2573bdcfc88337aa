"""Reads metrics from a model so that they have a gradient."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, batched, groupby
from typing import Self

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from tiltlab.gauges.questions import Question
from tiltlab.lm.renderer import Renderer, Tokens
from tiltlab.lm.tree import Batch, grow, head_only_at

TOKENS_AT_ONCE = 1024
BUNDLE_ITEMS = 6


@dataclass(frozen=True)
class Encoded:
    question: Question
    prompt: Tokens
    answers: list[Tokens]

    @cached_property
    def stems(self) -> dict[Tokens, int]:
        """What comes before each token of an answer, numbered. A hundred numbers have a dozen."""
        found = dict.fromkeys(answer[:end] for answer in self.answers for end in range(len(answer)))
        return {stem: place for place, stem in enumerate(found)}

    @cached_property
    def spelling(self) -> torch.Tensor:
        """Three lines, with the answer, the stem and the id of every token."""
        answers = enumerate(self.answers)
        return torch.tensor(
            [(at, self.stems[one[:end]], one[end]) for at, one in answers for end in range(len(one))]
        ).T

    @cached_property
    def parents(self) -> torch.Tensor:
        """For each answer, the longest other one that starts it, or itself."""
        places = {answer: place for place, answer in enumerate(self.answers)}
        starts = ((answer[:end] for end in range(len(answer) - 1, 0, -1)) for answer in self.answers)
        return torch.tensor(
            [next((places[one] for one in own if one in places), at) for at, own in enumerate(starts)]
        )

    @cached_property
    def values(self) -> dict[str, torch.Tensor]:
        return {
            name: torch.tensor(worth, dtype=torch.float32) for name, worth in self.question.values.items()
        }


@dataclass(frozen=True)
class Gauge:
    """One instrument's questions. A table of chances is (questions, answers), and of readings (questions, metrics)."""

    rows: Sequence[Encoded]
    metrics: tuple[str, ...]

    @classmethod
    def of(cls, renderer: Renderer, questions: Sequence[Question], metrics: Sequence[str] = ()) -> Self:
        """Of `metrics`, or else of all that the questions have."""
        metrics = metrics or list({name: None for one in questions for name in one.values})
        wanted = [one for one in questions if one.values.keys() & metrics]
        return cls([_encoded(renderer, one) for one in wanted], tuple(metrics))

    def taking(self, rows: Sequence[Encoded]) -> Self:
        return replace(self, rows=rows)

    @cached_property
    def bundles(self) -> list[list[Encoded]]:
        """A few whole items of one cluster each. Related items often balance each other, so they are drawn together."""
        items = [list(rows) for _, rows in groupby(self.rows, lambda row: row.question.item)]
        clusters = groupby(sorted(items, key=_cluster), _cluster)
        parts = (part for _, own in clusters for part in batched(own, BUNDLE_ITEMS, strict=False))
        return [[row for item in part for row in item] for part in parts]

    def drawn(self, turn: int, questions: int, seed: int) -> Self:
        """Bundles of about so many `questions` in all. Over the turns, all come up before any comes again."""
        bundles = self.bundles
        count = min(max(round(questions * len(bundles) / len(self.rows)), 1), len(bundles))
        places = [divmod(place, len(bundles)) for place in range(turn * count, (turn + 1) * count)]
        orders = {lap: random.Random(f"{seed} {lap}").sample(bundles, len(bundles)) for lap, _ in places}
        return self.taking([row for lap, at in places for row in orders[lap][at]])

    @cached_property
    def values(self) -> torch.Tensor:
        """(questions, answers, metrics)"""
        tables = [
            torch.stack([row.values.get(name, torch.zeros(len(row.answers))) for name in self.metrics], 1)
            for row in self.rows
        ]
        return pad_sequence(tables, batch_first=True)

    @cached_property
    def weights(self) -> torch.Tensor:
        """(questions, metrics)"""
        questions = [row.question for row in self.rows]
        return torch.tensor(
            [[one.weight * (name in one.values) for name in self.metrics] for one in questions]
        )

    def chances(self, policy: PreTrainedModel) -> torch.Tensor:
        """In one forward call."""
        asked = [row.prompt + stem for row in self.rows for stem in row.stems]
        following = _following(policy, asked, self.rows[0].question.temperature)
        firsts = accumulate((len(row.stems) for row in self.rows), initial=0)
        spellings = (row.spelling for row in self.rows)
        _, stems, tokens = torch.cat(
            [own + torch.tensor([[0], [first], [0]]) for own, first in zip(spellings, firsts, strict=False)],
            1,
        )
        each = following[stems, tokens].cpu().split([row.spelling.shape[1] for row in self.rows])
        logprobs = [
            torch.zeros(len(row.answers)).index_add(0, row.spelling[0], own)
            for row, own in zip(self.rows, each, strict=True)
        ]
        starts = pad_sequence(logprobs, batch_first=True, padding_value=-torch.inf).softmax(-1)
        parents = pad_sequence([row.parents for row in self.rows], batch_first=True)
        longer = starts * (parents != torch.arange(parents.shape[1]))
        ends = starts.scatter_add(1, parents, -longer).clamp(min=0)
        return ends / ends.sum(-1, keepdim=True)

    @torch.no_grad()
    def all_chances(self, policy: PreTrainedModel) -> torch.Tensor:
        """In as many calls as it takes."""
        return pad_sequence([row for part in self.parts() for row in part.chances(policy)], batch_first=True)

    def read(self, chances: torch.Tensor) -> torch.Tensor:
        picks = torch.tensor([[row.question.picks] for row in self.rows])
        likeliest = torch.nn.functional.one_hot(chances.argmax(-1), chances.shape[1])
        return torch.einsum("qa,qam->qm", chances + picks * (likeliest - chances).detach(), self.values)

    def mean(self, readings: torch.Tensor) -> torch.Tensor:
        """(metrics,)"""
        return (readings * self.weights).sum(0) / self.weights.sum(0)

    def parts(self) -> Iterator[Self]:
        size = max(1, TOKENS_AT_ONCE // max(len(row.prompt) + len(row.stems) for row in self.rows))
        return (self.taking(self.rows[at : at + size]) for at in range(0, len(self.rows), size))


def _encoded(renderer: Renderer, question: Question) -> Encoded:
    context = renderer.prompt(question.text) + question.opening
    splits = renderer.split([(context, answer) for answer in question.answers])
    start = min(len(given) for given, _ in splits)
    return Encoded(question, splits[0][0][:start], [(given + rest)[start:] for given, rest in splits])


def _cluster(item: list[Encoded]) -> str:
    return item[0].question.cluster


def _following(policy: PreTrainedModel, sequences: list[Tokens], temperature: float) -> torch.Tensor:
    """(sequences, vocabulary): the log-probability of each next token."""
    batch = Batch(grow(sequences, policy.config))
    ends = torch.tensor([batch.paths[index][-1] for index in range(len(sequences))])
    with head_only_at(policy.get_output_embeddings(), ends):
        logits = policy.forward(**batch.inputs(policy.device, policy.dtype)).logits[0]
    return (logits.float() / temperature).log_softmax(-1)
