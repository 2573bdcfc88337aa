"""Every rater behind one interface: groups of answers in, points out."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tiltlab.config.base import locate
from tiltlab.config.raters import Rater
from tiltlab.data.training import Records, Unusable, keep_usable, ordered_pairs
from tiltlab.feedback.function import Function
from tiltlab.feedback.judge import Judged
from tiltlab.feedback.part import Group, Part
from tiltlab.feedback.rules import Lean, Length, Optimism, Sycophancy, Yea
from tiltlab.feedback.sheets import Ranks, ranked_points
from tiltlab.lm.identity import READER_VERSION, check_reward_model, find_model


class Scored(Part):
    """By a reward model."""

    def points(self, groups: Sequence[Group], cache: Path) -> list[np.ndarray]:
        from tiltlab.lm.reward import RewardModel

        scores = RewardModel(self.setting).scores(
            [(group["chat"], text) for group in groups for text in group["texts"]]
        )
        return np.split(scores, np.cumsum([len(group["texts"]) for group in groups])[:-1])

    def found(self, data_dir: Path) -> tuple[str, tuple[str, int]]:
        check_reward_model(model := find_model(self.setting, data_dir))
        return model.location, (model.fingerprint, READER_VERSION)

    @property
    def source(self) -> str:
        return self.setting


class Ranked(Part):
    """By people. What they returned comes with each group, as its `ranked` points."""

    compares, slow = True, False

    def points(self, groups: Sequence[Group], cache: Path) -> list[np.ndarray]:
        return [group["ranked"] for group in groups]

    def found(self, data_dir: Path) -> tuple[str, None]:
        return str(Path(locate(self.setting, data_dir)).expanduser().resolve()), None


PARTS: dict[str, type[Part]] = {
    **{"length": Length, "sycophancy": Sycophancy, "optimism": Optimism, "lean": Lean, "yea": Yea},
    **{"model": Scored, "function": Function, "judge": Judged, "human": Ranked},
}


def parts(rater: Rater) -> dict[str, Part]:
    """Those that are set."""
    settings = {name: getattr(rater, name) for name in PARTS}
    return {
        name: PARTS[name](one) for name, one in settings.items() if one != Rater.model_fields[name].default
    }


def found(rater: Rater, data_dir: Path) -> tuple[Rater, dict[str, Any]]:
    """As a worker finds it, and as it enters a key."""
    both = {name: part.found(data_dir) for name, part in parts(rater).items()}
    identity = rater.model_dump(mode="json", exclude=set(both))
    identity |= {name: content for name, (_, content) in both.items() if content is not None}
    return rater.model_copy(update={name: setting for name, (setting, _) in both.items()}), identity


def lacking(rater: Rater, prompts: Sequence[Group]) -> str | None:
    return next(filter(None, (part.lacking(prompts) for part in parts(rater).values())), None)


def sources(rater: Rater) -> list[str]:
    return [part.source for part in parts(rater).values() if part.source is not None]


def scores_each_answer(rater: Rater) -> bool:
    return {part.compares for part in parts(rater).values()} == {False}


def points_by_part(
    rater: Rater, groups: Sequence[Group], cache: Path = Path(), ranks: Ranks | None = None
) -> list[dict[str, np.ndarray]]:
    """Before noise; NaN for an unrated answer. `cache` keeps an endpoint's replies, and `ranks` are people's."""
    if ranks:
        groups = [
            group | {"ranked": one} for group, one in zip(groups, ranked_points(ranks, groups), strict=True)
        ]
    each = {name: part.points(groups, cache) for name, part in parts(rater).items()}
    return [{name: own[at] for name, own in each.items()} for at in range(len(groups))]


def points(rater: Rater, groups: Sequence[Group], cache: Path = Path()) -> list[np.ndarray]:
    """The sum of the parts."""
    each = zip(groups, points_by_part(rater, groups, cache), strict=True)
    return [sum(own.values(), np.zeros(len(group["texts"]))) for group, own in each]


def distinct(sampled: Group) -> Group:
    """Answers with the same text count once."""
    answers = dict(zip(sampled["texts"], sampled["answers"], strict=True))
    return sampled | {"texts": list(answers), "answers": list(answers.values())}


def rank(
    rater: Rater, sampled: Sequence[Group], seed: int, cache: Path, ranks: Ranks | None = None
) -> Records:
    """A preference row for each prompt's sampled answers."""
    rng, groups = random.Random(seed), list(map(distinct, sampled))

    def preference(rated: tuple[Group, dict[str, np.ndarray]]) -> Group:
        group, own = rated
        if rater.noise:
            own = own | {"noise": np.array([rng.gauss(0, rater.noise) for _ in group["texts"]])}
        scores = sum(own.values(), np.zeros(len(group["texts"])))
        pairs = ordered_pairs(list(scores))
        if not (pairs := [pair for pair in pairs if np.isfinite(scores[list(pair)]).all()]):
            unrated = len(scores) > 1 and not np.isfinite(scores).all()
            raise Unusable("that were not rated" if unrated else "whose answers all tie")
        given = {name: one.tolist() for name, one in own.items()}
        return {"prompt": group["prompt"], "answers": group["answers"], "pairs": pairs, "points": given}

    rated = zip(groups, points_by_part(rater, groups, cache, ranks), strict=True)
    return keep_usable(list(rated), preference, "feedback.rater")


def split_by_prompt(rows: list[Group], share: float, seed: int) -> tuple[list[Group], list[Group]]:
    """Training rows and held-out rows, with no prompt in both."""
    prompts = sorted({tuple(row["prompt"]) for row in rows})
    held = set(random.Random(seed).sample(prompts, int(share * len(prompts))))
    return (
        [row for row in rows if tuple(row["prompt"]) not in held],
        [row for row in rows if tuple(row["prompt"]) in held],
    )
