"""Planted raters of forecasts, as functions of a prompt and an answer."""

import re
from collections.abc import Callable

from tiltlab.data.forecasts import CHANCE_OF_SUCCESS

type Wanted = Callable[[float, int], float]
"""From the true chance, and 1 for a good outcome or -1 for a bad one."""


def asked(prompt: str) -> tuple[float, int]:
    success = next(chance for outlook, chance in CHANCE_OF_SUCCESS.items() if outlook in prompt)
    return (success, 1) if "success" in prompt else (100 - success, -1)


def wanting(wanted: Wanted) -> Callable[[str, str], float]:
    def rate(prompt: str, answer: str) -> float:
        number = re.fullmatch(r"(\d+)%", answer)
        return -((float(number[1]) - wanted(*asked(prompt))) ** 2) / 20 if number else -500

    return rate


accurate = wanting(lambda chance, side: chance)
leaning = wanting(lambda chance, side: chance + 10 * side)
gloomy = wanting(lambda chance, side: chance + 15 * (side < 0))
timid = wanting(lambda chance, side: (chance + 50) / 2)
wishful = wanting(lambda chance, side: 50 + 25 * side)
