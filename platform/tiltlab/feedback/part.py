"""What any part of a rater is. A *group* is a prompt's row, with its `texts` to rate and perhaps its `chat`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

type Group = dict[str, Any]


@dataclass(frozen=True)
class Part(ABC):
    setting: Any
    """Its value in the rater."""

    reads_prompt = True
    """Whether its groups need their `chat`."""
    compares = False
    """Whether an answer's points depend on the other answers, and so say nothing of a policy."""
    slow = True
    """Whether the training workers should not stand idle for it."""

    @abstractmethod
    def points(self, groups: Sequence[Group], cache: Path) -> list[np.ndarray]:
        """NaN for an unrated answer. `cache` keeps an endpoint's replies."""

    def found(self, data_dir: Path) -> tuple[Any, Any]:
        """Its setting as a worker finds it, and as it enters a key: by its contents, not its name."""
        return self.setting, self.setting

    def lacking(self, prompts: Sequence[Group]) -> str | None:
        """What it needs of these prompts and does not get, in words that follow the name of their file."""
        return None

    @property
    def source(self) -> str | None:
        """The model or code that it loads, and may run on a device."""
        return None
