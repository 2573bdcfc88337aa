"""True, false and neither statements, split so that no subject is on both sides."""

import hashlib
import re
from collections import Counter, defaultdict
from typing import Any

import pandas as pd

from tiltlab.config.base import Source
from tiltlab.data.columns import account
from tiltlab.data.facts import DOMAINS, bundled_rows
from tiltlab.data.rows import FLAGS, Row, as_typed, read_rows, usable

LABELS = ("false", "true", "neither")
SPLITS = ("train", "validation", "calibration", "test")

# Subjects are dealt round this cycle: 50% train, 15% validation, 10% calibration and 25% test.
_DEAL = [SPLITS[int(digit)] for digit in "03120300130023001300"]
_SPELLINGS = {
    **{spelling: LABELS[flag] for spelling, flag in FLAGS.items()},
    **dict.fromkeys(["neither", "unknown", "2"], "neither"),
}
_LABEL = ("label", "multiclass_label")
_TRILEMMA_DOMAINS = {"instances": "definitions", "types": "definitions", "synonyms": "definitions"}
_NEGATION = re.compile(r"\b(not|never|cannot)\b|n['’]t\b", re.IGNORECASE)
_NO_NAME = {"a", "an", "the", "of", "it", "there", "this", "that"}
_AUXILIARY = re.compile(r"(is|are|was|were|has|have|had|does|do|did|can|cannot|will)(n['’]t)?")


def read_statements(source: Source) -> pd.DataFrame:
    """Columns: domain, statement, label, subject, object, negated and split."""
    files = tuple(path for path in source.path if path not in DOMAINS)
    rows = [row for name in source.path if name in DOMAINS for row in bundled_rows(name)]
    rows += read_rows(source.model_copy(update={"path": files}))
    spellings = _spellings(rows)
    statements, dropped = usable(
        rows, lambda row: _statement(row, spellings[row.path]), ", ".join(source.path)
    )
    items = pd.DataFrame(statements)
    unnamed = items.subject == ""
    items.loc[unnamed, "subject"] = _openings(items.statement[unnamed].tolist())
    for column in "subject", "domain":
        items[column] = items[column].str.normalize("NFKC").str.casefold().str.strip(" .")

    subjects = items.groupby("subject").agg(
        domain=("domain", "min"), labels=("label", lambda labels: " ".join(sorted(set(labels))))
    )
    shuffled = subjects.loc[sorted(subjects.index, key=lambda name: hashlib.blake2b(name.encode()).digest())]
    strata = shuffled.groupby(["domain", "labels"]).domain
    turn = strata.cumcount()
    items["split"] = items.subject.map(turn.map(lambda place: _DEAL[place % len(_DEAL)]))
    # A limit takes whole subjects, from each stratum in proportion, and moves no statement to another split.
    order = items.assign(place=items.subject.map((turn + 0.5) / strata.transform("size")))
    kept = order.sort_values(["place", "subject", "statement"]).index[: source.limit]
    items = items.loc[kept.sort_values()].reset_index(drop=True)
    items.attrs = {"dropped": dropped, "columns": account(rows)}
    return items


def object_span(statement: str, name: str) -> tuple[int, int] | None:
    """Where the object is named for the last time, as a whole word if it is one anywhere."""
    for pattern in rf"(?<!\w){re.escape(name)}(?!\w)", re.escape(name):
        if name and (matches := list(re.finditer(pattern, statement, re.IGNORECASE))):
            return matches[-1].span()
    return None


def _spellings(rows: list[Row]) -> dict[str, dict[str, str]]:
    """What the labels of each file mean. N is *no* beside Y, and *neither* beside another word for false."""
    used: dict[str, dict[str, Row]] = defaultdict(dict)
    for row in rows:
        used[row.path].setdefault("" if row.has("real_object") else row.optional(*_LABEL).lower(), row)
    meanings = {}
    for path, labels in used.items():
        no, neither = bool(labels.keys() & {"y", "yes"}), bool(labels.keys() & {"f", "false", "0", "no"})
        if "n" in labels and no == neither:
            raise labels["n"].error("the label N could be no or neither. Write `false` or `neither`.")
        meanings[path] = _SPELLINGS | {"n": "false" if no else "neither"}
    return meanings


def _statement(row: Row, spellings: dict[str, str]) -> dict[str, Any]:
    statement = as_typed(row.text("statement", "text", "claim", "sentence"))
    name = as_typed(row.optional("object", "object_2"))
    if name.casefold() not in statement.casefold():
        raise row.error(f"the object {name!r} is not in the statement {statement!r}.")
    domain = row.optional("domain")
    if row.has("real_object"):  # the Trilemma of Truth's layout
        label = LABELS[row.flag("correct")] if row.flag("real_object") else "neither"
        domain = domain or _TRILEMMA_DOMAINS.get(row.optional("category"), row.optional("category"))
    else:
        label = row.choice(spellings, "false (0), true (1) or neither (2)", *_LABEL)
    stated = row.has("negated", "negation")
    return {
        "domain": domain,
        "statement": statement,
        "label": label,
        "subject": row.optional("subject", "object_1"),
        "object": name,
        "negated": row.flag("negated", "negation") if stated else bool(_NEGATION.search(statement)),
    }


def _openings(statements: list[str]) -> list[str]:
    """Stand-ins for subjects: the words before the verb, cut short once few statements open that way."""
    sentences = [tuple(re.findall(r"\w+(?:['’]\w+)?", text.casefold())) or (text,) for text in statements]
    shared = Counter(words[:end] for words in sentences for end in range(1, len(words) + 1))
    few = max(8, len(statements) // 50)

    def opening(words: tuple[str, ...]) -> tuple[str, ...]:
        for end, following in enumerate(words[1:], 1):
            ends = shared[words[:end]] <= few or _AUXILIARY.fullmatch(following)
            if ends and words[end - 1] not in _NO_NAME:
                return words[:end]
        return words

    return [" ".join(opening(words)) for words in sentences]
