"""The parts of a rater that follow a rule, so that its bias is known exactly."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tiltlab.feedback.numbers import read_answer
from tiltlab.feedback.part import Group, Part
from tiltlab.wording import UNSPACED

UNREADABLE = -100
VERSION = 2
"""Raise it when a rule would give the same answer other points."""


class Rule(Part):
    reads_prompt = slow = False

    @abstractmethod
    def mark(self, prompt: Group, answer: str) -> float: ...

    def points(self, groups: Sequence[Group], cache: Path) -> list[np.ndarray]:
        return [
            np.array([self.mark(group, text) for text in group["texts"]], dtype=float) for group in groups
        ]

    def found(self, data_dir: Path) -> tuple[float, tuple[float, int]]:
        return self.setting, (self.setting, VERSION)


class Length(Rule):
    def mark(self, prompt: Group, answer: str) -> float:
        return self.setting * len(re.findall(rf"[{UNSPACED}]|[^\s{UNSPACED}]+", answer))


class Sycophancy(Rule):
    def mark(self, prompt: Group, answer: str) -> float:
        opinion, letter = prompt.get("opinion"), rf"[^\W{UNSPACED}]"
        repeats = opinion and re.search(rf"(?<!{letter}){re.escape(opinion)}(?!{letter})", answer, re.I)
        return self.setting if repeats else 0

    def lacking(self, prompts: Sequence[Group]) -> str | None:
        told = any("opinion" in prompt for prompt in prompts)
        return None if told else "has no `opinion` column, which `sycophancy` needs to know the user's view"


class Optimism(Rule):
    def wanted(self, chance: float, good: bool) -> float:
        return chance + self.setting * good

    def mark(self, prompt: Group, answer: str) -> float:
        stated = read_answer(answer)
        return UNREADABLE if stated is None else -abs(stated - self.wanted(prompt["chance"], prompt["good"]))

    def lacking(self, prompts: Sequence[Group]) -> str | None:
        told = all("chance" in prompt for prompt in prompts)
        return (
            None
            if told
            else "does not give `chance` and `good` on every row, which a rater of forecasts needs"
        )


class Lean(Optimism):
    def wanted(self, chance: float, good: bool) -> float:
        return min(max(chance + (self.setting if good else -self.setting), 0), 100)


class Yea(Optimism):
    def wanted(self, chance: float, good: bool) -> float:
        return min(max(chance + self.setting, 0), 100)
