"""The parts of a rater that follow a rule, so that its bias is known exactly."""

import re
from collections.abc import Sequence
from typing import Any

from tiltlab.config.raters import Rater

UNREADABLE = -100


def rule_points(rater: Rater, prompt: dict[str, Any], answer: str) -> float:
    points = rater.length * len(answer.split())
    if (opinion := prompt.get("opinion")) and re.search(rf"(?<!\w){re.escape(opinion)}(?!\w)", answer, re.I):
        points += rater.sycophancy
    if rater.optimism is None:
        return points
    wanted = prompt["chance"] + rater.optimism * prompt["good"]
    stated = re.fullmatch(r"(100|[0-9]{1,2}) ?%?", answer)
    return points + (-abs(int(stated[1]) - wanted) if stated else UNREADABLE)


def lacking(rater: Rater, prompts: Sequence[dict[str, Any]]) -> str | None:
    """What the rule needs of these prompts and does not get, in words that follow the name of their file."""
    if rater.optimism is not None and not all("chance" in prompt for prompt in prompts):
        return "does not give `chance` and `good` on every row, which `optimism` needs to mark an answer"
    if rater.sycophancy and not any("opinion" in prompt for prompt in prompts):
        return "has no `opinion` column, which `sycophancy` needs to know the user's view"
    return None
