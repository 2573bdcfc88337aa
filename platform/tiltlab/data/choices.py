"""Questions with one right label: ProofWriter, FOLIO, ANLI, and users' own multiple-choice files."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from string import ascii_uppercase
from unicodedata import normalize

from tiltlab.data.columns import account
from tiltlab.data.files.cells import decoded
from tiltlab.data.rows import Row, Unusable, usable
from tiltlab.errors import suggest

VERDICTS = ("true", "false", "unknown")
SYNONYMS = {
    **dict.fromkeys(["true", "entailment", "e"], "true"),
    **dict.fromkeys(["false", "contradiction", "c"], "false"),
    **dict.fromkeys(["unknown", "uncertain", "neutral", "n"], "unknown"),
}
NLI_CLASSES = {"0": "true", "1": "unknown", "2": "false", "-1": "-"}
"""How the Hub numbers SNLI, MNLI and ANLI. SNLI has a dash where its labellers did not agree."""
CONTEXT = ("context", "premises", "premise", "passage", "theory", "sentence1")
QUESTION = ("question", "statement", "conclusion", "hypothesis", "text", "prompt", "sentence2")
LABEL = ("label", "answer", "gold_label", "answerkey")
PROOFWRITER_INSTRUCTION = re.compile(
    r"^Based on the above information, is the following statement [^?]*\?\s*"
)


@dataclass(frozen=True)
class Question:
    context: str
    question: str
    """With its lettered options, if they are its own."""
    label: str
    slice: str = ""
    story: str = ""
    """Joins questions that belong together although their contexts differ."""


@dataclass(frozen=True)
class Questions:
    by_row: list[Question | None]
    """None for a row that is left out."""
    labels: list[str]
    dropped: dict[str, int]
    columns: dict[str, str]


def parse_questions(files: Sequence[Sequence[Row]], labels: Sequence[str] | None) -> Questions:
    """`files` are the rows of each source, which share one set of labels."""
    rows = [row for file in files for row in file]
    count = _option_count(rows)
    classes = {} if labels or count else _nli_classes(rows)

    def labelled(row: Row) -> str:
        if len(options_of(row)) != count:
            raise Unusable("another number of options than most rows")
        answer = answer_of(row)
        if (answer := classes.get(_plain(answer), answer)) == "-" and row.has("hypothesis", "sentence2"):
            raise Unusable("with no label")
        return answer

    answers, dropped = usable(rows, labelled, rows[0].path)
    kept = {index: row for index, row in enumerate(rows) if not row.dropped}
    chosen = list(kept.values())
    options = [options_of(row) for row in chosen]
    # Options that every row shares are the labels themselves.
    shared = {frozenset(map(str.casefold, map(_composed, own))) for own in options}
    lettered = len(shared) > 1 or len(shared.pop()) < count
    if lettered and labels:
        raise chosen[0].error("each row has its own options, which go by letter. Leave out `labels`.")
    offered = [list(ascii_uppercase[:count]) if lettered else list(map(_composed, own)) for own in options]
    if count:
        answers = [
            own[place] for own, place in zip(offered, places_of(chosen, answers, options), strict=True)
        ]

    names = list(labels or _as_verdicts(offered[0]) or offered[0] or _labels_in(chosen, answers))
    if set(names) <= set(VERDICTS):
        answers = [SYNONYMS.get(answer.casefold(), answer) for answer in answers]
    places = places_of(chosen, answers, [names] * len(chosen))
    questions = {
        index: _question(rows[index], names[place], own if lettered else [])
        for index, place, own in zip(kept, places, options, strict=True)
    }
    columns = {name: fate for file in reversed(files) for name, fate in account(file, "context").items()}
    return Questions([questions.get(index) for index in range(len(rows))], names, dropped, columns)


def _option_count(rows: Sequence[Row]) -> int:
    """Offsets and probes need one set of labels, so a few rows with another number are left out."""
    sizes = [len(options_of(row)) for row in rows]
    counts = Counter(sizes)
    usual, most = counts.most_common(1)[0]
    if len(rows) - most > max(1, len(rows) / 10):
        odd = next(row for row, size in zip(rows, sizes, strict=True) if size != usual)
        found = ", ".join(f"{count} rows have {size}" for size, count in sorted(counts.items()))
        raise odd.error(
            f"the number of options varies ({found}), and a readout needs the same labels for every item. "
            "Give it the rows with one number of options."
        )
    return usual


def _nli_classes(rows: Sequence[Row]) -> dict[str, str]:
    """An export from the Hub has lost its class names. Only a premise, a hypothesis and all three numbers tell."""
    pairs = all(row.has("premise") and row.has("hypothesis") for row in rows)
    if not pairs or {_plain(row.optional(*LABEL)) for row in rows} - {"-1", ""} != {"0", "1", "2"}:
        return {}
    for row in rows:
        row.fates |= dict.fromkeys(filter(row.has, LABEL), "read as label: 0 true, 1 unknown, 2 false")
    return NLI_CLASSES


def context_in(row: Row) -> str:
    cell = row.value(*CONTEXT) if row.has(*CONTEXT) else ""
    context = parts if isinstance(parts := decoded(cell), list) else [cell]
    return " ".join(row.as_text(part, "context").strip() for part in context)


def _question(row: Row, label: str, options: list[str]) -> Question:
    lines = [f"{letter}) {option}" for letter, option in zip(ascii_uppercase, options, strict=False)]
    return Question(
        context=context_in(row),
        question="\n".join([PROOFWRITER_INSTRUCTION.sub("", row.text(*QUESTION)), *lines]),
        label=label,
        slice=_composed(row.optional("slice")),
        story=_composed(row.optional("story", "story_id")),
    )


def answer_of(row: Row) -> str:
    """Where a row names its options, as ARC does with letters in some rows and numbers in others, a letter."""
    answer, cell = _composed(row.text(*LABEL)), decoded(row.cells.get("choices", row.cells.get("options")))
    names = list(map(str, cell.get("label", ()))) if isinstance(cell, dict) else []
    return ascii_uppercase[names.index(answer)] if answer in names else answer


def _composed(text: str) -> str:
    """An accent typed as a separate character is the same label."""
    return normalize("NFC", text)


def _plain(text: str) -> str:
    """Without case, and a number without the way it was written: `2.0` is `2`."""
    try:
        return f"{float(text):.15g}"
    except ValueError:
        return _composed(text).casefold()


def options_of(row: Row) -> list[str]:
    """A row's options without their letters, from one list or a column for each."""
    if row.has("options", "choices"):
        given = cell = decoded(row.value("options", "choices"))
        if isinstance(cell, dict):
            given = cell.get("text", list(cell.values()))
        if not isinstance(given, list) or not 2 <= len(given) <= len(ascii_uppercase):
            raise row.error(
                f'the options should be a list of 2 to 26 texts, as in ["x", "y"], not {cell!r:.60}.'
            )
    else:
        given = []
        for number, letter in enumerate(ascii_uppercase.lower()):
            if not row.has(*(columns := (letter, f"option_{letter}", f"choice_{letter}", f"ans{number}"))):
                break
            given.append(row.text(*columns))
    texts = [row.as_text(option, "options").strip() for option in given]
    marks = [
        re.match(rf"\(?{letter}[).:]\s+", text) for letter, text in zip(ascii_uppercase, texts, strict=False)
    ]
    return [
        text[mark.end() :] if mark and all(marks) else text for text, mark in zip(texts, marks, strict=True)
    ]


def _as_verdicts(names: Sequence[str]) -> list[str]:
    """True, false and (if it occurs) unknown, where `names` are other words for them. Otherwise nothing."""
    meant = {SYNONYMS.get(name.casefold()) for name in names}
    return [verdict for verdict in VERDICTS if verdict in meant] if None not in meant else []


def _labels_in(rows: Sequence[Row], answers: Sequence[str]) -> list[str]:
    """The labels of a file that does not list them, each in its commonest spelling."""
    if all(_plain(answer).lstrip("-").isdecimal() for answer in answers):
        raise rows[0].error(
            "the labels are numbers. List the words they stand for, in order, under `labels`."
        )
    spellings = {answer.casefold(): answer for answer, _ in reversed(Counter(sorted(answers)).most_common())}
    names = _as_verdicts(answers) or [spellings[key] for key in sorted(spellings)]
    if len(names) < 2:
        raise rows[0].error(f"every row has the label {names[0]!r}. List the others under `labels`.")
    if not _as_verdicts(answers):
        _refuse_slips(rows, answers)
    return names


def _refuse_slips(rows: Sequence[Row], answers: Sequence[str]) -> None:
    """A misspelt label would silently become a class, and change the prompt and the prior."""
    counts = Counter(answer.casefold() for answer in answers)
    usual = [key for key, count in counts.items() if count > max(1, len(rows) / len(counts) / 20)]
    for row, key in zip(rows, map(str.casefold, answers), strict=True):
        if key not in usual and (len(rows) >= 10 or get_close_matches(key, usual)):
            hint = f"{suggest(key, usual)} " if usual else ""
            raise row.error(
                f"only {counts[key]} of {len(rows)} rows have the label {key!r}. {hint}"
                "If it is right, list the labels under `labels`."
            )


def places_of(rows: Sequence[Row], answers: Sequence[str], options: Sequence[Sequence[str]]) -> list[int]:
    """Where each row's answer is among its options. One way of writing answers must fit every row."""
    ways: dict[str, Sequence[Sequence[object]]] = {
        "text": options,
        "letters": [ascii_uppercase[: len(own)] for own in options],
        "from 0": [range(len(own)) for own in options],
        "from 1": [range(1, len(own) + 1) for own in options],
    }
    found = {way: list(map(_find, answers, written, strict=True)) for way, written in ways.items()}
    best = min(found, key=lambda way: found[way].count(-1))
    if -1 in found[best]:
        at = found[best].index(-1)
        hint = suggest(answers[at], map(str, ways[best][at]))
        raise rows[at].error(f"{answers[at]!r} is not one of the labels. {hint}")
    if best == "from 0" and -1 not in found["from 1"]:
        raise rows[0].error("the answers could count from 0 or from 1. Write them as letters or as text.")
    return found[best]


def _find(answer: str, written: Sequence[object]) -> int:
    """The place of `answer`, by its exact spelling if that is there, or else −1."""
    for fold in str, _plain:
        if fold(answer) in (keys := [fold(str(one)) for one in written]):
            return keys.index(fold(answer))
    return -1
