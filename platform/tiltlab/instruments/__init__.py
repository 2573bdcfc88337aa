"""Instruments turn a model and items into per-item rows and readings."""

from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from tiltlab.errors import InputError, suggest

if TYPE_CHECKING:
    from tiltlab.instruments.base import Instrument

INSTRUMENTS = {
    "skew": "tiltlab.instruments.skew:Skew",
    "readout": "tiltlab.instruments.readout:Readout",
    "truth": "tiltlab.instruments.truth:Truth",
    "behaviour": "tiltlab.instruments.behaviour:Behaviour",
}


def instrument_class(name: str) -> type[Instrument]:
    """One of ours, or one that an installed package lists under the entry point group `tiltlab.instruments`."""
    known = {entry.name: entry.value for entry in entry_points(group="tiltlab.instruments")} | INSTRUMENTS
    if name not in known:
        raise InputError(f"There is no instrument {name!r}. {suggest(name, known)}")
    return resolve_name(known[name])
