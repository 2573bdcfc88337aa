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
from tiltlab.feedback.part import Group, Part


class Function(Part):
    def found(self, data_dir: Path) -> tuple[str, str]:
        """Edited code is another rater."""
        home, _, attribute = self.setting.rpartition(":")
        found = f"{locate(home, data_dir)}:{attribute}" if home.endswith(".py") else self.setting
        try:
            inspect.signature(_load(found)).bind("prompt", "answer")
            file = found.rpartition(":")[0] if home.endswith(".py") else inspect.getfile(resolve_name(home))
        except Exception as error:
            raise InputError(
                f"The rater {self.setting} is not a function of (prompt, answer): {cause_of(error)}"
            ) from error
        return found, attribute + hashlib.sha256(Path(file).read_bytes()).hexdigest()

    def points(self, groups: Sequence[Group], cache: Path) -> list[np.ndarray]:
        """An answer for which the function gives `None` or NaN is left unrated."""
        function = _load(self.setting)

        def points(prompt: str, answer: str) -> float:
            try:
                given = function(prompt, answer)
                return math.nan if given is None else float(given)
            except Exception as error:
                raise RunError(
                    f"The rater {self.setting} failed on the answer {answer!r:.60}: {cause_of(error)}"
                ) from error

        return [
            np.array([points(transcript(group["chat"]), text) for text in group["texts"]]) for group in groups
        ]

    @property
    def source(self) -> str:
        """Empty for an installed module."""
        return home if (home := self.setting.rpartition(":")[0]).endswith(".py") else ""


def _load(name: str) -> Callable[[str, str], Any]:
    home, _, attribute = name.rpartition(":")
    return runpy.run_path(home)[attribute] if home.endswith(".py") else resolve_name(name)
