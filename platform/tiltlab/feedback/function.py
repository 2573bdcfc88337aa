"""A user's own Python function as a rater."""

import ast
import hashlib
import inspect
import math
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import invalidate_caches
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np

from tiltlab.config.base import locate
from tiltlab.data.chat import transcript
from tiltlab.errors import InputError, RunError, cause_of, suggest
from tiltlab.feedback.part import Group, Part
from tiltlab.patches import replaced


class Function(Part):
    def found(self, data_dir: Path) -> tuple[str, str]:
        try:
            found, contents = find_function(self.setting, data_dir)
            with loaded(found) as function:
                inspect.signature(function).bind("prompt", "answer")
        except Exception as error:
            raise InputError(
                f"The rater {self.setting} is not a function of (prompt, answer): {cause_of(error)}"
            ) from error
        return found, contents

    def points(self, groups: Sequence[Group], cache: Path) -> list[np.ndarray]:
        """An answer for which the function gives `None` or NaN is left unrated."""

        def points(rate: Callable[[str, str], Any], prompt: str, answer: str) -> float:
            try:
                given = rate(prompt, answer)
                if given is not None and math.isinf(float(given)):
                    raise RunError(
                        f"it gave {float(given)}. Give a finite number, or None to leave it unrated."
                    )
                return math.nan if given is None else float(given)
            except Exception as error:
                raise RunError(
                    f"The rater {self.setting} failed on the answer {answer!r:.60}: {cause_of(error)}"
                ) from error

        with loaded(self.setting) as function:
            return [
                np.array([points(function, transcript(group["chat"]), text) for text in group["texts"]])
                for group in groups
            ]

    @property
    def source(self) -> str:
        return source_of(self.setting)


def find_function(name: str, data_dir: Path) -> tuple[str, str]:
    """As a worker finds it, and as it enters a key: with its file's code, and that of its imports from beside it."""
    home, _, attribute = name.rpartition(":")
    if source_of(name):
        home = locate(home, data_dir)
        files = _with_imports(Path(home))
    else:
        files = [Path(inspect.getfile(resolve_name(home)))]
    return f"{home}:{attribute}", attribute + "".join(
        hashlib.sha256(file.read_bytes()).hexdigest() for file in files
    )


def source_of(name: str) -> str:
    """Empty for an installed module."""
    return home if (home := name.rpartition(":")[0]).endswith(".py") else ""


@contextmanager
def loaded(name: str) -> Iterator[Callable[..., Any]]:
    """A file imports what is beside it, as a script does. Those modules go with the block: they may be edited."""
    home, _, attribute = name.rpartition(":")
    if not home.endswith(".py"):
        yield resolve_name(name)
        return
    folder, before = Path(home).resolve().parent, set(sys.modules)
    invalidate_caches()
    # Bytecode would outlive an edit of the same size within a second.
    with replaced(sys, "path", [str(folder), *sys.path]), replaced(sys, "dont_write_bytecode", True):
        try:
            if attribute not in (defined := runpy.run_path(home)):
                functions = (key for key, value in defined.items() if callable(value))
                raise InputError(f"{Path(home).name} has no {attribute!r}. {suggest(attribute, functions)}")
            yield defined[attribute]
        finally:
            for module in _imported_from(folder) - before:
                del sys.modules[module]


def _imported_from(folder: Path) -> set[str]:
    """By their names too, since a virtual environment may lie in the folder."""
    here = {path.stem for path in folder.iterdir()}
    return {
        name
        for name, module in list(sys.modules.items())
        if (top := name.partition(".")[0]) in here
        and (spec := getattr(module, "__spec__", None))
        and any(
            Path(place).is_relative_to(folder / top) or Path(place) == folder / f"{top}.py"
            for place in spec.submodule_search_locations or [spec.origin or ""]
        )
    }


def _with_imports(file: Path) -> list[Path]:
    """The file, and then each that it imports from its folder: through others too, and inside functions."""
    folder, files = file.parent, [file]
    for importer in files:
        for parts in _imports(importer, folder):
            for length in range(1, len(parts) + 1):
                stem = folder.joinpath(*parts[:length])
                candidates = stem / "__init__.py", stem.with_name(f"{stem.name}.py")
                files += [path for path in candidates if path.is_file() and path not in files]
    return files


def _imports(file: Path, folder: Path) -> Iterator[list[str]]:
    """Each dotted name that might be a module, split."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        match node:
            case ast.Import(names):
                yield from (alias.name.split(".") for alias in names)
            case ast.ImportFrom(module, names, level):
                package = file.relative_to(folder).parts[:-level] if level else ()
                yield from ([*package, *(module.split(".") if module else ()), alias.name] for alias in names)
            case ast.Call(
                ast.Name("import_module" | "__import__") | ast.Attribute(attr="import_module"),
                [ast.Constant(str(name)), *_],
            ):
                yield name.split(".")
