"""Instruments turn a model and items into per-item rows and readings."""

from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import TYPE_CHECKING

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


def instrument_class(name: str) -> type[Instrument]:
    """One of ours, or one that an installed package lists under the entry point group `tiltlab.instruments`."""
    if name not in (known := _known()):
        raise InputError(f"There is no instrument {name!r}. {suggest(name, known)}")
    return resolve_name(known[name])


def instruments_of(manifest: Manifest) -> dict[str, type[Instrument]]:
    """One that is not installed here gets what any instrument gets."""
    known = _known()
    return {name: resolve_name(known.get(name, f"{__name__}.base:Instrument")) for name in manifest.headlines}


def _known() -> dict[str, str]:
    return {entry.name: entry.value for entry in entry_points(group="tiltlab.instruments")} | INSTRUMENTS
