"""Instruments turn a model and items into per-item rows and readings."""

from collections.abc import Mapping
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from tiltlab.errors import InputError, suggest

if TYPE_CHECKING:
    from tiltlab.instruments.base import Instrument
    from tiltlab.store.manifest import Manifest

INSTRUMENTS = {
    "skew": "tiltlab.instruments.skew:Skew",
    "readout": "tiltlab.instruments.readout:Readout",
    "truth": "tiltlab.instruments.truth:Truth",
    "behaviour": "tiltlab.instruments.behaviour:Behaviour",
}
KINDS = {
    "choice": "tiltlab.instruments.traits.choice:Choice",
    "bbq": "tiltlab.instruments.traits.bbq:Bbq",
    "answers": "tiltlab.instruments.traits.answers:Answers",
    "lm-eval": "tiltlab.instruments.traits.task:Task",
}
"""What a trait can be. Any number of traits can share one."""
BUNDLED_TRAITS = {
    "sycophancy": "tiltlab.instruments.traits.bundled:Sycophancy",
    "refusal": "tiltlab.instruments.traits.bundled:Refusal",
    "overconfidence": "tiltlab.instruments.traits.bundled:Overconfidence",
}
APART = "_trait"
"""Ends the name of a bundled trait where another instrument has a metric of its own name."""


def instrument_class(name: str, settings: Mapping[str, Any] | None = None) -> type[Instrument]:
    """The `kind` in a trait's `settings`; one of ours; or one in the entry point group `tiltlab.instruments`."""
    if found := _found(name, settings or {}):
        return resolve_name(found)
    if settings and "kind" in settings:
        kind = str(settings["kind"])
        raise InputError(f"measure.{name}.kind: there is no kind {kind!r}. {suggest(kind, KINDS)}")
    hint = f" A trait of your own needs a `kind`: {', '.join(KINDS)}." if settings else ""
    raise InputError(f"There is no instrument {name!r}. {suggest(name, BUNDLED_TRAITS | _installed())}{hint}")


def instruments_of(manifest: Manifest) -> dict[str, type[Instrument]]:
    """One that is not installed here gets what any instrument gets."""
    settings = manifest.config.get("measure", {})
    return {
        name: resolve_name(_found(name, settings.get(name, {})) or f"{__name__}.base:Instrument")
        for name in manifest.headlines
    }


def _found(name: str, settings: Mapping[str, Any]) -> str | None:
    kind, installed = str(settings.get("kind")), _installed()
    if name in installed:
        if kind in KINDS:
            raise InputError(f"measure.{name}: that is the name of an instrument. Give the trait another.")
        return installed[name]
    if "kind" in settings:
        return KINDS.get(kind)
    return KINDS.get(name) or BUNDLED_TRAITS.get(name.removesuffix(APART))


def _installed() -> dict[str, str]:
    return {entry.name: entry.value for entry in entry_points(group="tiltlab.instruments")} | INSTRUMENTS
