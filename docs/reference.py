"""Writes reference.md from the commands, the settings' docstrings and the trainers' options.

python docs/reference.py
"""

import inspect
import json
import re
from annotationlib import Format
from collections.abc import Iterator
from enum import EnumType
from pathlib import Path
from pkgutil import resolve_name
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAliasType, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

import tiltlab
from tiltlab.cli import app
from tiltlab.config import stages
from tiltlab.config.base import Settings, Source
from tiltlab.config.budget import Limit
from tiltlab.config.methods import METHODS
from tiltlab.config.raters import Judge, Rater
from tiltlab.config.resources import Resources
from tiltlab.config.search import Range, Search
from tiltlab.config.study import Config
from tiltlab.config.wandb import Wandb
from tiltlab.instruments import INSTRUMENTS, KINDS
from tiltlab.instruments.smooth import Smooth
from tiltlab.instruments.traits.rotations import Rotated
from tiltlab.instruments.traits.trait import Trait
from tiltlab.training.reward import REWARD
from tiltlab.training.sft import SFT

PAGE = Path(__file__).with_suffix(".md")
INTRODUCTION = """\
<!-- Written by `python docs/reference.py`. Edit the docstrings, and run that again. -->

# Reference

Settings go in a study's YAML file, or on the command line as `dotted.key=value`. Those of an instrument or
a trait go under `measure.NAME`. `${...}` is not interpolated. Quote any text that YAML would read as a boolean
or a number.
"""
TITLES: dict[type[Settings], str] = {
    Config: "Study",
    Source: "Data sources",
    stages.Optimisation: "Trained stages",
    stages.Supervised: "Supervised stages",
    stages.Lora: "LoRA",
    stages.Sft: "`sft`",
    stages.Feedback: "`feedback`",
    Rater: "Raters",
    Judge: "Judges",
    stages.Reward: "`reward`",
    stages.Align: "`align`",
    Limit: "Limits",
    Search: "`search`",
    Range: "Ranges",
    Resources: "`resources`",
    Wandb: "`wandb`",
    **{resolve_name(home): f"`{name}`" for name, home in INSTRUMENTS.items()},
    Smooth: "Smooth instruments",
    Trait: "Traits",
    Rotated: "Traits with options",
    **{resolve_name(home): f"`{name}`" for name, home in KINDS.items()},
}
"""A setting is described under the class that declares it. Those that inherit it link there."""
PLAIN = {bool: "true or false", int: "whole number", float: "number", str: "text"}
BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


def link(title: str) -> str:
    return f"[{title}](#{title.replace('`', '').replace(' ', '-').lower()})"


def unwrapped(text: str) -> str:
    """A line for each paragraph or list item, so that no break in a docstring is read as Markdown."""
    return re.sub(r"(?<=\S)\n(?!\n|- ) *", " ", inspect.cleandoc(text))


def described(name: str, text: str | None) -> str:
    """As the rest of a list item."""
    if not text:
        raise ValueError(f"{name} has no description. Give it a docstring.")
    return re.sub(r"\n(?=.)", "\n  ", unwrapped(text))


def in_words(kind: Any, constraints: tuple[Any, ...] = ()) -> str:
    origin, parts = get_origin(kind), get_args(kind)
    if isinstance(kind, TypeAliasType):
        return in_words(kind.__value__)
    if origin is Annotated:
        return in_words(parts[0], tuple(FieldInfo.from_annotation(kind).metadata))
    if origin is UnionType:
        return " or ".join(in_words(part) for part in parts if part is not NoneType)
    if origin is Literal:
        return " or ".join(f"`{part}`" for part in parts)
    if origin in (list, tuple):
        return "list" if parts[0] is Any else f"list of {in_words(parts[0]).replace('number', 'numbers')}"
    if origin is dict:
        return "mapping" if parts[1] is Any else f"name → {in_words(parts[1])}"
    if kind in PLAIN:
        bounds = (
            f"{sign} {getattr(one, key)}"
            for one in constraints
            for key, sign in BOUNDS.items()
            if hasattr(one, key)
        )
        return f"{PLAIN[kind]} {' and '.join(bounds)}".strip()
    return link(TITLES[kind])


def default_of(field: FieldInfo) -> str:
    value = field.default
    if field.is_required():
        return "; required"
    if isinstance(value, Source):
        value = {"path": value.name, "limit": value.limit} if value.limit else value.name
    if value in (None, (), {}) or isinstance(value, Settings):
        return ""
    return f"; default `{json.dumps(value).replace('"', '')}`"


def settings(block: type[Settings]) -> Iterator[str]:
    yield f"## {TITLES[block]}\n"
    if block.__doc__:
        yield f"{unwrapped(block.__doc__)}\n"
    bases = [base for base in block.__mro__[1:] if base in TITLES]
    if bases:
        yield f"It also takes the settings of {', '.join(link(TITLES[base]) for base in bases)}.\n"
    for name, field in block.model_fields.items():
        if name in inspect.get_annotations(block):
            takes = in_words(field.annotation, tuple(field.metadata)) + default_of(field)
            above = (
                f"As in {link(TITLES[base])}." for base in bases if name in inspect.get_annotations(base)
            )
            meaning = described(f"{block.__name__}.{name}", field.description or next(above, None))
            yield f"- **`{name}`** ({takes}). {meaning}"
    if headlines := getattr(block, "headlines", None):
        yield "\n| Headline metric | Default margin |\n|---|---|"
        for name, metric in headlines.items():
            margin = (
                f"{metric.margin:g} {metric.unit}".strip() if metric.margin else "From its baseline's items"
            )
            yield f"| `{name}` | {margin} |"
    yield ""


def commands() -> Iterator[str]:
    yield "## Commands\n"
    for name, command in typer.main.get_command(app).commands.items():
        shown = {one: _usage(one) for one in command.params}
        arguments = [usage for one, usage in shown.items() if one.param_type_name == "argument"]
        yield f"### `tiltlab {name}`\n\n`tiltlab {' '.join([name, *arguments])}`\n\n{command.help}\n"
        for one, usage in shown.items():
            if one.help or one.param_type_name == "option":
                yield f"- **`{usage}`**{' (required)' * one.required}. {described(usage, one.help)}"
        yield ""


def _usage(parameter: Any) -> str:
    kind = parameter.type_descriptor.annotation
    choices = "|".join(kind) if isinstance(kind, EnumType) else ""
    value = parameter.metavar or choices or parameter.name.upper()
    if parameter.param_type_name == "argument":
        return value
    return parameter.opts[0] if parameter.is_flag else f"{parameter.opts[0]} {value}"


def trainer_options() -> Iterator[str]:
    recipes = {"sft": SFT, "reward": REWARD} | {
        name: resolve_name(one.recipe) for name, one in METHODS.items()
    }
    shared = set.intersection(*(set(recipe.options) for recipe in recipes.values()))
    rows = {"All": shared} | {f"`{name}`": set(recipe.options) - shared for name, recipe in recipes.items()}
    yield "## Trainer options\n\nThese options of TRL's configs may go in a stage's `trainer`.\n"
    yield "| Stage or method | Options |\n|---|---|"
    for name, options in rows.items():
        if options:
            yield f"| {name} | {', '.join(f'`{option}`' for option in sorted(options))} |"
    yield ""


def python() -> Iterator[str]:
    yield "## Python\n"
    for name in (
        *(f"tiltlab.{name}" for name in tiltlab.__all__ if name != "probes"),
        *(f"tiltlab.probes.{name}" for name in tiltlab.probes.__all__),
        "tiltlab.study.gate.breaches",
        "tiltlab.report.export_figures",
        "tiltlab.instruments.skew.comparisons.model_table",
        "tiltlab.instruments.skew.comparisons.pair_table",
        "tiltlab.instruments.skew.comparisons.variance_ratio",
        "tiltlab.instruments.truth.stored.load_probes",
    ):
        found = resolve_name(name)
        summary = described(name, inspect.getdoc(found).partition("\n\n")[0])
        takes = "" if name.endswith("Error") else f"({', '.join(_parameters(found))})"
        yield f"- **`{name}{takes}`**. {summary}"


def _parameters(function: Any) -> Iterator[str]:
    signature = inspect.signature(function, annotation_format=Format.STRING)
    return (name + "=" * (one.default is not one.empty) for name, one in signature.parameters.items())


def text() -> str:
    blocks = (line for block in TITLES for line in settings(block))
    page = "\n".join([INTRODUCTION, *commands(), *blocks, *trainer_options(), *python(), ""])
    return re.sub(r"\n{3,}", "\n\n", page)


if __name__ == "__main__":
    PAGE.write_text(text())
