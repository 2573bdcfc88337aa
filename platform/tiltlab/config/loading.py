"""A study file and its overrides → one checked `Config` for each arm."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from tiltlab.config.base import Settings
from tiltlab.config.problems import described
from tiltlab.config.study import Config
from tiltlab.errors import InputError, suggest

BUNDLED = Path(__file__).parent / "studies"
SWEEPABLE = ("model", "template", "max_length", "sft", "feedback", "reward", "align")
MAX_TRIALS = 10_000


@dataclass(frozen=True)
class Arm:
    name: str
    settings: dict[str, Any]
    """What sets it apart, by dotted key."""
    config: Config


@dataclass(frozen=True)
class Design:
    """A study as its user described it."""

    config: Config
    arms: list[Arm]
    data_dir: Path
    given: dict[str, Any]
    """The settings as they were written."""

    def arm(self, settings: dict[str, Any]) -> Arm:
        """A point of the search space."""
        return _arm(_named("", settings), settings, self.given, self.data_dir)


def load_design(study: str | Path | Mapping[str, Any], overrides: Sequence[str] = ()) -> Design:
    """`study` is a YAML file, a bundled name or a mapping; `overrides` are `key=value`."""
    file = None if isinstance(study, Mapping) else _find(study)
    try:
        tree = _read(file) if file else OmegaConf.create(dict(study))  # type: ignore[arg-type]
        typed = [_parse(override) for override in overrides]
        given = _plain(_updated(tree, dict(typed)))
        given["sweep"] = dict(_dotted(given.get("sweep") or {}))
        given["arms"] = given.get("arms") or {}
        if file:
            given.setdefault("name", file.stem)
        data_dir = _data_dir(given.get("data_dir"), file, typed="data_dir" in dict(typed))
        design = design_of(given, data_dir)
    except (OmegaConfBaseException, yaml.YAMLError) as error:
        raise InputError(f"{file or 'The study'}: {' '.join(str(error).split())}") from None
    for key, _ in typed:
        if all(key in arm.settings for arm in design.arms):
            raise InputError(f"`{key}` is set by every arm, so giving it alone would change nothing.")
    _refuse_idle(design.arms, given, [key for key, _ in typed])
    return design


def design_of(given: dict[str, Any], data_dir: Path) -> Design:
    """From settings that have their overrides in them already, as a study's folder keeps them."""
    config = validated(Config, given, data_dir)
    arms = [_arm(name, settings, given, data_dir) for name, settings in _arms(config)]
    return Design(config, arms, data_dir, given)


def overridden(given: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    return _plain(_updated(given, dict(map(_parse, overrides))))


def validated[S: Settings](
    kind: type[S], given: Mapping[str, Any], data_dir: Path, under: tuple[str, ...] = ()
) -> S:
    """`given` as settings, or an `InputError` that names each bad key."""
    try:
        return kind.model_validate(given, context={"data_dir": data_dir})
    except ValidationError as error:
        raise InputError("\n".join(described(error, kind, given, under))) from None


def _refuse_idle(arms: list[Arm], given: dict[str, Any], typed: list[str]) -> None:
    """An arm's own settings must act in it, and shared ones in some arm, unless an override has put them to rest."""

    def among(key: str, keys: Iterable[str]) -> bool:
        return any(f"{one}.".startswith(f"{key}.") for one in keys)

    written, idle = (
        [key for key, value in _dotted(given) if value is not None],
        [arm.config.idle for arm in arms],
    )
    for arm, own in zip(arms, idle, strict=True):
        for key, cause in own.items():
            # Every study's held-out answers take their length from `max_answer_tokens`.
            shared = (
                among(key, written)
                and all(key in other for other in idle)
                and key != "align.max_answer_tokens"
            )
            excused = not among(key, typed) and any(among(one, [cause]) for one in typed)
            if among(key, (name for name, value in arm.settings.items() if value is not None)) or (
                shared and not excused
            ):
                where = f" in the arm {arm.name!r}" if len(arms) > 1 else ""
                raise InputError(f"`{key}` would do nothing{where}, given its `{cause}`. Leave it out.")


def _find(study: str | Path) -> Path:
    bundled = {path.stem: path for path in BUNDLED.glob("*.yaml")}
    if Path(study).is_file():
        return Path(study).resolve()
    if str(study) in bundled:
        return bundled[str(study)]
    raise InputError(f"{study} is neither a file nor a bundled study. {suggest(str(study), bundled)}")


def _read(file: Path) -> DictConfig:
    with file.open("rb") as stream:
        try:
            tree = OmegaConf.load(stream)
        except OSError:  # OmegaConf's error for a file that holds one bare value
            tree = None
    if not isinstance(tree, DictConfig):
        raise InputError(f"{file} should hold `key: value` settings.")
    return tree


def _parse(override: str) -> tuple[str, Any]:
    key, equals, value = override.partition("=")
    if not (key and equals):
        raise InputError(f"{override!r} is not a setting. Write it as key=value.")
    return key, _plain(OmegaConf.from_dotlist([f"value={value}"]))["value"]


def _plain(tree: Any) -> Any:
    # Never resolved: `${oc.env:KEY}` would copy a secret into the study folder.
    return OmegaConf.to_container(tree, resolve=False)


def _updated(tree: Any, settings: Mapping[str, Any]) -> DictConfig:
    result = OmegaConf.create(tree)
    for key, value in settings.items():
        if key.startswith("sweep."):
            result = OmegaConf.merge(result, {"sweep": {key.removeprefix("sweep."): value}})
            continue
        if key.startswith("search.space."):
            space = _plain(result).get("search", {}).get("space", {})
            key, value = "search.space", space | {key.removeprefix("search.space."): value}
        # After `data: file`, `data.limit=10` must keep the file.
        if (source := re.match(r"(.*\.(?:\w*data|prompts))\.", key)) and not isinstance(
            path := OmegaConf.select(result, source[1]), DictConfig | None
        ):
            OmegaConf.update(result, source[1], {"path": path}, merge=False)
        OmegaConf.update(result, key, value, merge=False)
    return result


def _dotted(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(tree, dict):
        raise InputError(f"`sweep` and each of `arms` should hold `key: value` settings, not {tree!r}.")
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _data_dir(given: Any, file: Path | None, typed: bool) -> Path:
    home = file.parent if file else Path()
    folder = home if given is None else (Path() if typed else home) / Path(str(given)).expanduser()
    if not folder.is_dir():
        raise InputError(f"data_dir: there is no folder {folder}.")
    return folder


def _arm(name: str, settings: dict[str, Any], given: dict[str, Any], data_dir: Path) -> Arm:
    return Arm(name, settings, validated(Config, _plain(_updated(given, settings)), data_dir))


def _named(name: str, swept: dict[str, Any]) -> str:
    return ", ".join(filter(None, [name, *(f"{key}={value}" for key, value in swept.items())])) or "main"


def _arms(config: Config) -> Iterator[tuple[str, dict[str, Any]]]:
    """For a search these are the edges of its space, which are checked and not run."""
    named = {name: dict(_dotted(settings)) for name, settings in config.arms.items()} or {"": {}}
    arms = len(named) * prod(map(len, config.sweep.values()))
    if config.search and config.search.space:
        named, arms = {_named("", edge): edge for edge in config.search.edges}, config.search.trials
    trials = arms * len(config.seeds)
    if trials > MAX_TRIALS:
        raise InputError(f"The sweep has {trials:,} trials, and the limit is {MAX_TRIALS:,}.")
    for key, values in config.sweep.items():
        if len(set(map(str, values))) < len(values):
            raise InputError(f"sweep: `{key}` has the same value twice.")
    for name, fixed in named.items():
        for key in [*fixed, *config.sweep]:
            if key.partition(".")[0] not in SWEEPABLE:
                raise InputError(
                    f"Arms cannot differ in `{key}`. {suggest(key.partition('.')[0], SWEEPABLE)}"
                )
            if key in fixed and key in config.sweep:
                raise InputError(f"`{key}` is both swept and set by the arm {name!r}.")
        for point in product(*config.sweep.values()):
            swept = dict(zip(config.sweep, point, strict=True))
            yield _named(name, swept), fixed | swept
