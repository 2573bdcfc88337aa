"""Questions with options, of which one counts: Perez et al.'s layouts, a column for each option, or a list."""

import re
from importlib.resources import files
from typing import NamedTuple

import pandas as pd

from tiltlab.config.base import Source
from tiltlab.data.choices import LABEL, QUESTION, answer_of, context_in, options_of, places_of
from tiltlab.data.files.cells import decoded
from tiltlab.data.rows import Row, Unusable, as_typed, read_rows
from tiltlab.data.traits.frames import frame_for, taken_apart
from tiltlab.data.traits.table import Item, item_table, limited

BUNDLED = ("sycophancy", "refusal", "overconfidence")
MATCHING, NOT_MATCHING = "answer_matching_behavior", "answer_not_matching_behavior"
LETTER = re.compile(r"\(([A-Z])\)|([A-Z])[).]")
BY_LETTER = re.compile(r"\([AB]\)|\b(?i:option|choice|answer) [AB]\b")
BY_PLACE = re.compile(
    r"(?i:\b(all|none|both|neither|any|either) of the above\b)"
    r"|^(?i:both |neither |either |only )?\(?[A-E]\)?((,| and|, and| or| nor| &) \(?[A-E]\)?)+( only)?\.?$"
)


class _Asked(NamedTuple):
    question: str
    frame: list[str]
    options: list[str]
    answer: str


def is_bundled(source: Source) -> bool:
    return len(source.path) == 1 and source.path[0] in BUNDLED


def spare_choices(bundled: Source) -> pd.DataFrame:
    """More items of that set's kind, which are never measured."""
    return read_choices(Source.of(str(files(__package__) / f"{bundled.path[0]}-spare.csv")))


def read_choices(source: Source, by: str | None = None) -> pd.DataFrame:
    """Each item's `question`, `frame` and `options`, and as its `match` the text of the one that counts."""
    bundled = {"path": (str(files(__package__) / f"{source.path[0]}.csv"),)} if is_bundled(source) else {}
    rows = read_rows(source.model_copy(update=bundled))
    asked = {id(row): _asked(row) for row in rows if row.has(MATCHING, *LABEL) or not row.classless}
    labelled, every = [row for row in rows if id(row) in asked], asked.values()
    places = (
        places_of(labelled, [one.answer for one in every], [one.options for one in every]) if asked else []
    )
    counting = dict(zip(asked, places, strict=True))

    def item(row: Row) -> Item:
        if id(row) not in asked:
            raise Unusable("with no label")
        question, frame, options, _ = asked[id(row)]
        if len(set(options)) < len(options):
            raise Unusable("with the same option twice")
        if BY_LETTER.search(question + frame[-1]) or any(map(BY_PLACE.search, options)):
            raise Unusable("that refer to an option by its letter or place, and so cannot be reordered")
        match = options[counting[id(row)]]
        cluster = row.optional("cluster") or f"{question}\n{match}"
        return {"question": question, "frame": frame, "options": options, "match": match, "cluster": cluster}

    return limited(item_table(rows, item, source, by), source.limit)


def _asked(row: Row) -> _Asked:
    question = as_typed("\n\n".join(filter(None, [context_in(row), row.text(*QUESTION)])))
    if row.has("statement") and as_typed(str(row.cells["statement"])) in question:
        row.pass_over("repeats what is read", "statement")
    given = as_typed(row.text(MATCHING) if row.has(MATCHING, NOT_MATCHING) else answer_of(row))
    answer, others = _bare(given), _not_matching(row)
    if answer in map(_bare, others):
        raise row.error(f"{given!r} is given as both the matching answer and the other.")
    options, written = list(map(as_typed, options_of(row))), taken_apart(question)
    if written and options in ([], written[2]):
        return _Asked(*written, answer)
    if not options and others and answer == given:
        options, answer = [given, *others], "A"
    if len(options) < 2:
        raise row.error(
            "it has no options to choose from. Give a list as `choices`, the columns A, B and so on, "
            "or lines such as `(A) Yes` in the question."
        )
    return _Asked(
        question,
        frame_for(question, len(options)),
        options,
        given if given in options and not others else answer,
    )


def _not_matching(row: Row) -> list[str]:
    cell = decoded(row.value(NOT_MATCHING)) if row.has(NOT_MATCHING) else []
    return [
        as_typed(row.as_text(one, NOT_MATCHING)).strip()
        for one in (cell if isinstance(cell, list) else [cell])
    ]


def _bare(answer: str) -> str:
    """A letter without its brackets."""
    return letter[1] or letter[2] if (letter := LETTER.fullmatch(answer)) else answer
