"""pydantic's errors in our words, each with an example of what the setting takes."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

KINDS = {
    "int": ("a whole number", "8"),
    "float": ("a number", "0.5"),
    "finite": ("a finite number", "0.5"),
    "bool": ("true or false", "true"),
    "string": ("text", '"text"'),
    "list": ("a list", "[first, second]"),
    "tuple": ("a list", "[first, second]"),
    "dict": ("`key: value` settings", "{key: value}"),
    "model": ("`key: value` settings", "{key: value}"),
}
"""The first word of an error's type → what is wanted, and an example for a setting with no default."""
BOUNDS = {"gt": "greater than", "ge": "of at least", "lt": "less than", "le": "of at most"}
type Problem = Mapping[str, Any]


def described(
    error: ValidationError, kind: type[BaseModel], given: Mapping[str, Any], under: tuple[str, ...]
) -> Iterator[str]:
    """A line for each bad key. One that takes several forms has a problem for each."""
    by_key: dict[tuple[str | int, ...], list[Problem]] = defaultdict(list)
    for problem in error.errors():
        # A list whose only entry is refused is also reported as empty.
        if not (problem["type"] == "too_short" and len(problem["input"]) >= problem["ctx"]["min_length"]):
            by_key[tuple(_key(problem, given))].append(problem)
    for path, problems in by_key.items():
        if path and any(other[:-1] == path for other in by_key) and problems[0]["type"] != "value_error":
            continue  # The fault is in one of its entries.
        yield f"{'.'.join(map(str, (*under, *path))) or 'study'}: {_message(problems, kind, path)}"


def _key(problem: Problem, given: Any) -> Iterator[str | int]:
    """Its place as the user wrote it, without the names that pydantic gives to a union's members."""
    for part in problem["loc"]:
        if part in (
            given if isinstance(given, Mapping) else range(len(given)) if isinstance(given, list) else ()
        ):
            given = given[part]
            yield part
    if problem["type"] == "missing":
        yield problem["loc"][-1]


def _message(problems: list[Problem], kind: type[BaseModel], path: tuple[str | int, ...]) -> str:
    for problem in problems:
        if problem["type"] == "value_error":
            return str(problem["ctx"]["error"])
    first, wants = problems[0], [_wanted(problem) for problem in problems]
    given = first["input"]
    if len(problems) == 1 and first["type"] == "string_type" and isinstance(given, bool | int | float):
        return f'YAML read this as {given!r}, not as text. Put it in quotes, as in "{str(given).lower()}".'
    example = _example(_field(kind, path)) or wants[0][1]
    written = f"{path[-1]}: {example}" if path and isinstance(path[-1], str) else example
    if first["type"] == "missing":
        return f"this setting is required. For example, `{written}`."
    wanted = " or ".join(dict.fromkeys(words for words, _ in wants))
    return f"this takes {wanted}, not {given!r}. For example, `{written}`."


def _wanted(problem: Problem) -> tuple[str, str]:
    """In words, and as an example."""
    limits = problem.get("ctx", {})
    for name in BOUNDS.keys() & limits.keys():
        inside = limits[name] + {"gt": 1, "lt": -1}.get(name, 0)
        return f"a number {BOUNDS[name]} {limits[name]:.10g}", f"{inside:.10g}"
    if problem["type"] == "literal_error":
        return limits["expected"], limits["expected"].rpartition(" or ")[2]
    for name in {"min_length", "max_length"} & limits.keys():
        words, example = KINDS["string" if isinstance(problem["input"], str) else "list"]
        return (
            f"{words} with a length of at {'least' if name == 'min_length' else 'most'} {limits[name]}",
            example,
        )
    return KINDS.get(problem["type"].partition("_")[0], ("another kind of value", "VALUE"))


def _field(kind: type[BaseModel] | None, path: tuple[str | int, ...]) -> FieldInfo | None:
    field = None
    for part in path:
        field = kind.model_fields.get(str(part)) if kind else None
        kind = field and _block(field)
    return field


def _block(field: FieldInfo) -> type[BaseModel] | None:
    forms = (field.annotation, *get_args(field.annotation))
    return next((form for form in forms if isinstance(form, type) and issubclass(form, BaseModel)), None)


def _example(field: FieldInfo | None) -> str:
    """Its default, or that of the first setting in it that has one."""
    if field and field.examples:
        return field.examples[0]
    if field and (block := _block(field)):
        inner = ((name, _example(one)) for name, one in block.model_fields.items())
        return next((f"{{{name}: {example}}}" for name, example in inner if example), "")
    plain = field and isinstance(field.default, str | int | float | tuple) and field.default not in ("", ())
    return json.dumps(field.default) if field and plain else ""
