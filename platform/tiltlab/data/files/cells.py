"""What every format gives: named cells, and the lists that a table can hold only as text."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from unicodedata import normalize

type Numbered = Iterator[tuple[str, Any]]
"""Each record, after its place in the file."""

NO_CLASS = object()
"""The cell of a row to which its data set gives no class."""

_TOKEN = re.compile(
    r"""(?P<value>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.+-]++(?!\())
    |(?P<open>[\[{(]|(?:array|np\.\w+)\()
    |(?P<close>[\]})])
    |(?P<note>,\s*(?:dtype=[^,)]+|shape=\([\d, ]*\)))
    |\S""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Unreadable:
    """A cell that is an error only if its column is used."""

    problem: str


@lru_cache(4096)
def column_name(name: object) -> str:
    return "_".join(normalize("NFC", str(name)).lower().split())


def filled(value: object) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value is not None and value == value


def numbered(records: list[Any]) -> Numbered:
    return ((f"row {number}", record) for number, record in enumerate(records, 1))


def decoded(cell: Any) -> Any:
    """The list or object that a cell spells in JSON, or as Python or NumPy prints it. Otherwise the cell."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        # JSON has no place for a set, or for the `...` with which NumPy shortens an array.
        return json.loads(json.dumps(ast.literal_eval("".join(_as_python(cell)))))
    return cell


def _as_python(text: str) -> Iterator[str]:
    """NumPy prints no commas, and Python alone would join `['a' 'b']` into one text."""
    last = None
    for token in _TOKEN.finditer(text):
        kind = token.lastgroup
        if last in ("value", "close") and kind in ("value", "open"):
            yield ","
        if kind != "note":
            yield token[0][-1] if kind == "open" else "None" if token[0] == "nan" else token[0]
            last = kind
