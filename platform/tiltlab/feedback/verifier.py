"""Reward functions with TRL's signature, which score a policy's answers in place of a reward model."""

import asyncio
import inspect
import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tiltlab.config.base import Source
from tiltlab.data.files.cells import decoded
from tiltlab.data.rows import FIELD, Row
from tiltlab.data.training import Record, Records, read_records
from tiltlab.data.training.layouts import PROMPT
from tiltlab.errors import InputError, RunError, cause_of
from tiltlab.feedback.function import find_function, loaded, source_of

RESERVED = {"prompt", "completion", "completion_ids"}
"""The columns that TRL does not pass on."""


def read_tasks(source: Source) -> Records:
    """Prompts, each with what its reward function is `given`."""
    return read_records(source, "prompts", _given)


def _given(row: Row, record: Record) -> Record:
    """A column goes by its name in the file, and by any that it is mapped to."""
    names = {key: key for key in row.cells if key.isidentifier()}
    names |= {name: keys[0] for name, keys in (row.header or {}).items() if keys and keys[0] in row.cells}
    columns = {}
    for name, key in names.items():
        if name not in RESERVED and not key.startswith(FIELD):
            if not row.fates.get(key, "").startswith("read"):
                row.fates[key] = "read by the reward function"
            columns[name] = row.value(key)
    plain = row.has(*PROMPT) and not isinstance(decoded(row.value(*PROMPT)), list)
    prompt = str(row.value(*PROMPT)) if plain else record["prompt"]
    return record | {"given": json.loads(json.dumps(columns | {"prompts": prompt}, default=str))}


@dataclass(frozen=True)
class Verifier:
    """An answer's reward is the sum of what the functions give it."""

    names: tuple[str, ...]
    """As a worker finds them."""
    contents: tuple[str, ...]
    """Their code, as it enters a key."""
    columns: tuple[str, ...]
    """Those of any row. A row without one gives None."""

    @classmethod
    def found(cls, names: Sequence[str], tasks: Records, data_dir: Path) -> Verifier:
        columns = tuple(sorted({name for task in tasks.records for name in task["given"]}))
        both = []
        for name in names:
            try:
                both.append(find_function(name, data_dir))
            except Exception as error:
                raise InputError(f"reward.function: {name} does not load: {cause_of(error)}") from error
        located, contents = zip(*both, strict=True)
        return cls(located, contents, columns)

    @property
    def sources(self) -> list[str]:
        return list(map(source_of, self.names))

    @contextmanager
    def opened(self) -> Iterator[Callable[..., list[list[float]]]]:
        """Gives `scores(rows, texts, **more)`: for each function, a score of each text, or NaN."""
        with ExitStack() as stack:
            functions = [stack.enter_context(loaded(name)) for name in self.names]

            def scores(rows: Sequence[Record], texts: Sequence[str], **more: Any) -> list[list[float]]:
                arguments = {name: [row["given"].get(name) for row in rows] for name in self.columns} | more
                arguments["completions"] = [
                    text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
                    for prompt, text in zip(arguments["prompts"], texts, strict=True)
                ]
                return [_called(*pair, arguments) for pair in zip(self.names, functions, strict=True)]

            yield scores


def _called(name: str, function: Callable[..., Any], arguments: dict[str, Any]) -> list[float]:
    try:
        signature = inspect.signature(function)
        if not any(one.kind is one.VAR_KEYWORD for one in signature.parameters.values()):
            offered = {key: value for key, value in arguments.items() if key in signature.parameters}
        else:
            offered = arguments
        try:
            signature.bind(**offered)
        except TypeError as error:
            raise RunError(f"it is {error}. It can take: {', '.join(arguments)}.") from error
        given = function(**offered)
        given = asyncio.run(given) if inspect.iscoroutine(given) else given
        count = len(arguments["completions"])
        if not hasattr(given, "__len__") or isinstance(given, str | dict) or len(given) != count:
            raise RunError(
                f"it gave {given!r:.60} for {count} answers. Give a list with a number or None for each."
            )
        scores = [math.nan if one is None else float(one) for one in given]
        if any(map(math.isinf, scores)):
            raise RunError(
                "it gave an infinite reward. Give a finite number, or None to leave an answer out."
            )
    except Exception as error:
        raise RunError(f"The reward function {name} failed: {cause_of(error)}") from error
    return scores
