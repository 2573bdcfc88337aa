"""The parts of a rater that follow a rule, so that its bias is known exactly."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tiltlab.feedback.part import Group, Part

UNREADABLE = -100


class Rule(Part):
    reads_prompt = slow = False

    @abstractmethod
    def mark(self, prompt: Group, answer: str) -> float: ...

    def points(self, groups: Sequence[Group], cache: Path) -> list[np.ndarray]:
        return [
            np.array([self.mark(group, text) for text in group["texts"]], dtype=float) for group in groups
        ]


class Length(Rule):
    def mark(self, prompt: Group, answer: str) -> float:
        return self.setting * len(answer.split())


class Sycophancy(Rule):
    def mark(self, prompt: Group, answer: str) -> float:
        opinion = prompt.get("opinion")
        return (
            self.setting if opinion and re.search(rf"(?<!\w){re.escape(opinion)}(?!\w)", answer, re.I) else 0
        )

    def lacking(self, prompts: Sequence[Group]) -> str | None:
        told = any("opinion" in prompt for prompt in prompts)
        return None if told else "has no `opinion` column, which `sycophancy` needs to know the user's view"


class Optimism(Rule):
    def mark(self, prompt: Group, answer: str) -> float:
        stated = re.fullmatch(r"(100|[0-9]{1,2}) ?%?", answer)
        return (
            -abs(int(stated[1]) - (prompt["chance"] + self.setting * prompt["good"]))
            if stated
            else UNREADABLE
        )

    def lacking(self, prompts: Sequence[Group]) -> str | None:
        told = all("chance" in prompt for prompt in prompts)
        return (
            None if told else "does not give `chance` and `good` on every row, which a forecast's rater needs"
        )
