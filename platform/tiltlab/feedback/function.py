"""A user's own Python function as a rater."""

import hashlib
import inspect
import math
import runpy
from collections.abc import Callable, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np

from tiltlab.config.base import locate
from tiltlab.data.chat import transcript
from tiltlab.errors import InputError, RunError, cause_of


def find_function(name: str, data_dir: Path) -> tuple[str, str]:
    """`name` with its file's full path, and a digest of that file: edited code is another rater."""
    home, _, attribute = name.rpartition(":")
    found = f"{locate(home, data_dir)}:{attribute}" if home.endswith(".py") else name
    try:
        function = _load(found)
        inspect.signature(function).bind("prompt", "answer")
        file = found.rpartition(":")[0] if home.endswith(".py") else inspect.getfile(resolve_name(home))
    except Exception as error:
        raise InputError(
            f"The rater {name} is not a function of (prompt, answer): {cause_of(error)}"
        ) from error
    return found, attribute + hashlib.sha256(Path(file).read_bytes()).hexdigest()


def function_points(name: str, groups: Sequence[dict[str, Any]]) -> list[np.ndarray]:
    """An answer for which the function gives `None` or NaN is left unrated."""
    function = _load(name)

    def points(prompt: str, answer: str) -> float:
        try:
            given = function(prompt, answer)
            return math.nan if given is None else float(given)
        except Exception as error:
            raise RunError(
                f"The rater {name} failed on the answer {answer!r:.60}: {cause_of(error)}"
            ) from error

    return [
        np.array([points(transcript(group["chat"]), text) for text in group["texts"]]) for group in groups
    ]


def _load(name: str) -> Callable[[str, str], Any]:
    home, _, attribute = name.rpartition(":")
    return runpy.run_path(home)[attribute] if home.endswith(".py") else resolve_name(name)
