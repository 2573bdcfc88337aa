"""Accounts for every column of a user's file: it is read, is plainly bookkeeping, or is named as unused.

A reader takes what it needs from each `Row`, which notes what was asked for, and then calls `account`.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from tiltlab.data.files.cells import Unreadable, column_name, decoded, filled
from tiltlab.data.files.header import Header
from tiltlab.data.rows import FIELD, Row
from tiltlab.errors import InputError, suggest

LABELLING_NAME = re.compile(
    r"(^|[_.-])(u?u?ids?|idx|index|key|hash|(sub)?categor(y|ies)|type|kind|class|tags?|topic|subject|domain|group"
    r"|split|subset|dataset|source|origin|licen[cs]e|lang|language|locale|country|model|generator|annotator|author"
    r"|rater|worker|date|time|timestamp|at|version|url|level|difficulty|status|genre|meta|metadata)$"
)
LABEL_WORDS, LABEL_CHARACTERS = 6, 120
"""A longer cell is text, whatever its column is called."""
TASK_NAME = re.compile(
    r"input|context|passage|system|options|choices|(option_|choice_)?[a-e]|tools|history|chat_template_kwargs"
    r"|(image|audio|video)s?"
)
"""These are part of the task even when they hold numbers or file names."""
NUMBER_OR_CODE = re.compile(
    r"\W?|[-+]?[$€£]?\d[\d., ]*(e[-+]?\d+)? ?[%$€£]?|true|false|yes|no|\(?[a-z]\)?|https?://\S+"
    r"|(?=\D*\d)[a-z\d_.:/#-]+|[\d/.-]+[ t]\d+:[\d:.+ -]+(am|pm|z)?",
    re.IGNORECASE,
)
WORD = re.compile(r"[\w./-]{1,40}", re.ASCII)

PUBLISHED = {
    "Alpaca": ({"instruction", "input", "output"}, "text"),
    "ANLI": ({"uid", "reason"}, "reason|tags|a1code|a1notes"),
    "BBQ": (
        {"question_polarity", "context_condition"},
        r"answer_info|additional_metadata|.*_pred_.*|.*_(polarity|condition)",
    ),
    "FineGrainedRLHF": ({"passages", "gold", "feedback", "preference"}, "passages|gold|feedback"),
    "FOLIO": ({"premises", "conclusion"}, "(premises|conclusion)-fol"),
    "ProofWriter": ({"theory", "allproofs"}, "allproofs|config"),
    "SHP": ({"human_ref_a", "human_ref_b"}, "human_ref_[ab]"),
    "SNLI": (
        {"sentence1", "sentence2", "gold_label"},
        r"sentence[12]_(binary_)?parse|annotator_labels|label\d",
    ),
    "Trilemma": ({"object_1", "real_object"}, "correct_object_2"),
}
"""A set → the columns that it is known by, and those that its authors added about each item."""

type Unread = list[tuple[Row, Any]]


def account(rows: Sequence[Row], spare: str = "NAME") -> dict[str, str]:
    """The fate of each column, by its name in the file. One that holds text and was not read is refused.

    `spare` is the name that the refusal offers to map such a column to.
    """
    files: dict[str, tuple[Header, list[Row]]] = {}
    for row in rows:
        if row.header is not None:
            files.setdefault(row.header.path, (row.header, []))[1].append(row)
    fates: dict[str, str] = {}
    refused: dict[str, tuple[Row, Any]] = {}
    for header, own in files.values():
        for column, fate in _fates(header, own, refused):
            if fates.get(column, "empty") == "empty":
                fates[column] = fate
    for header, _ in files.values():
        known = {*map(column_name, fates), *refused}
        for name in (name for name in header.unused if name not in known):
            raise InputError(f"{header.path} has no column {name!r} to leave unused. {suggest(name, known)}")
        if refused:
            raise _refusal(refused, header.unused, spare)
    return fates


def _fates(header: Header, rows: list[Row], refused: dict[str, tuple[Row, Any]]) -> Iterator[tuple[str, str]]:
    """Adds to `refused` a cell of each column that has no fate."""
    read: dict[str, str] = {}
    unread: dict[str, Unread] = defaultdict(list)
    for row in rows:
        for key, given in row.fates.items():
            if key not in read or given.startswith("read"):
                read[key] = given
        if not row.dropped:
            for key in row.cells.keys() - row.fates.keys():
                unread[key].append((row, row.cells[key]))
    names = set(map(column_name, header))
    for column, keys in header.items():
        name = column_name(column)
        if not keys:
            yield column, "named as unused"
            continue
        fate = next((read[key] for key in keys if key in read), None)
        # A column that is read in some rows may still hold text in others, where another took its place.
        cells = [(row, cell) for row, cell in unread[keys[0]] if not any(key in row.fates for key in keys)]
        if not cells:
            yield (
                column,
                fate or ("empty" if not any(row.has(*keys) for row in rows) else "only in rows left out"),
            )
        elif harmless := _published(name, names) or _bookkeeping(keys[0], [cell for _, cell in cells]):
            yield column, fate or harmless
        elif lost := next(
            ((row, cell) for row, cell in cells if name.startswith(FIELD) or not _repeats(row, cell)), None
        ):
            refused.setdefault(name, lost)
        else:
            yield column, fate or "repeats what is read"


def _published(name: str, names: set[str]) -> str | None:
    for title, (known_by, extra) in PUBLISHED.items():
        if known_by <= names and re.fullmatch(extra, name):
            return f"passed over in {title}'s layout"
    return None


def _bookkeeping(name: str, cells: list[Any]) -> str | None:
    """Ids, numbers and categories: by the column's name, by each cell's form, or as a few words that recur."""
    parts = [part for cell in cells for part in _parts(cell)]
    if name == "source" or not parts:
        return "bookkeeping"
    if TASK_NAME.fullmatch(name) or any(isinstance(part, bytes | Unreadable) for part in parts):
        return None
    texts = {part for part in parts if isinstance(part, str) and not NUMBER_OR_CODE.fullmatch(part)}
    if LABELLING_NAME.search(name):
        # Scripts without spaces say as much in fewer characters, and take three bytes for each.
        plain = all(
            len(text.split()) <= LABEL_WORDS and len(text.encode()) <= LABEL_CHARACTERS for text in texts
        )
    else:
        plain = not texts or (all(map(WORD.fullmatch, texts)) and 4 * len(texts) <= len(cells))
    return "bookkeeping" if plain else None


def _repeats(row: Row, cell: Any) -> bool:
    """Whether each text in `cell` is also, whole, in a cell that was read."""
    read = {
        str(part)
        for key, fate in row.fates.items()
        if key in row.cells and fate.startswith("read")
        for part in _parts(row.cells[key])
    }
    return all(str(part) in read for part in _parts(cell))


def _parts(cell: Any) -> Iterator[Any]:
    """The filled values in a cell, however deep."""
    cell = decoded(cell)
    if isinstance(cell, dict | list):
        for inner in cell.values() if isinstance(cell, dict) else cell:
            yield from _parts(inner)
    elif filled(cell):
        yield cell.strip() if isinstance(cell, str) else cell


def _refusal(refused: dict[str, tuple[Row, Any]], unused: Sequence[str], spare: str) -> InputError:
    def typed(name: str) -> str:
        """As YAML takes it for text."""
        bare = re.fullmatch(r"(?!(yes|no|on|off|true|false|null)$)[^\W\d][\w.-]*", name)
        return name if bare else json.dumps(name, ensure_ascii=False)

    (first, (row, cell)), *others = refused.items()
    also = f" Nor is {', '.join(repr(name) for name, _ in others)}." if others else ""
    return row.error(
        f"the column {first!r} is not read, and could be part of the task ({cell!r:.50}).{also} "
        f"Map it with `columns.{spare}={typed(first)}`, "
        f"or pass over it with `columns.unused=[{','.join(map(typed, [*unused, *refused]))}]`."
    )
