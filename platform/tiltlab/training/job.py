"""One training stage, as a worker receives it, and the recipe that it is trained by."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tiltlab.config.resources import Resources
from tiltlab.config.stages import Optimisation
from tiltlab.lm.renderer import Template

if TYPE_CHECKING:
    from tiltlab.gauges.gauge import Gauge


def _ignore(_: object) -> None:
    pass


@dataclass(frozen=True, kw_only=True)
class Job[S: Optimisation]:
    settings: S
    resources: Resources
    seed: int
    template: Template
    rows: list[dict[str, Any]]
    """As `encoding` makes them."""
    model: str
    """Where training starts."""
    frozen: dict[str, str] = field(default_factory=dict)
    """An alignment stage's `reference`, and its `reward` or `existing_reward` model."""
    verify: Callable[..., list[list[float]]] | None = None
    """In place of a reward model: an opened `Verifier`."""
    held: Sequence[Gauge] = ()
    """The metrics whose drift it limits."""
    history: Path
    """The file of logged metrics."""
    states: Path
    """The folder of states to resume from."""
    shared: Path = Path()
    """The folder of the files that the study's models share. It lies beside the steps."""
    output: Path | None = None
    """Where a supervised stage saves its model."""
    exports: dict[int, Path] = field(default_factory=dict)
    """Update → where to save the policy."""
    until: int | None = None
    """The update at which to pause, with a state to resume from."""
    on_export: Callable[[int], None] = _ignore
    """Called on one worker, with the update, once an export is whole and no resume can train it again."""
    share: Callable[[list[Path]], None] = _ignore
    """Lets other nodes see the files of a state, where they share no disk."""
    withdraw: Callable[[Path], None] = _ignore
    """Takes an older state back from them."""


class Needs(NamedTuple):
    """An option acts only while the option `key` has one of `values`. None stands for leaving it out."""

    key: str
    values: Collection[Any]


type Options = Mapping[str, Needs | None]


@dataclass(frozen=True)
class Recipe:
    """How one kind of stage trains."""

    trainer: Callable[[Job], Any]
    config: type
    """The TRL config that its `trainer:` block goes to."""
    options: Options
    """Those of the config that act in it. Any other is refused, and so is one that TRL adds later."""
