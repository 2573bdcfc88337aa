"""Which of a row's answers beat which: from scores, ranks or verdicts."""

from itertools import combinations

from tiltlab.data.rows import Row, Unusable

VERDICTS = ("verdicts", "preference")
SCORES = [
    (form.format("chosen"), form.format("rejected"))
    for word in ("score", "rating", "reward")
    for form in (f"{word}_{{}}", f"{{}}_{word}", f"{{}}-{word}")
]


def ordered_pairs(scores: list[float]) -> list[tuple[int, int]]:
    """(better, worse) for every two answers that do not tie."""
    pairs = combinations(range(len(scores)), 2)
    return [(a, b) if scores[a] > scores[b] else (b, a) for a, b in pairs if scores[a] != scores[b]]


def ranked_pairs(row: Row, count: int) -> list[tuple[int, int]]:
    """Among `count` answers. A row that ranks them in several ways must not contradict itself."""
    ways = []
    if row.has("verdicts") or not row.has("ranks", "scores"):
        meetings = list(combinations(range(count), 2))
        verdicts = _numbers(row, len(meetings), *(VERDICTS if row.has(*VERDICTS) else ["scores"]))
        if not set(verdicts) <= {0, 1, 2}:
            raise row.error("each of `verdicts` is 1 (the first wins), 2 (the second) or 0 (a tie).")
        ways.append(
            [(a, b) if won == 1 else (b, a) for (a, b), won in zip(meetings, verdicts, strict=True) if won]
        )
    if row.has("ranks"):
        ways.append(ordered_pairs([-rank for rank in _numbers(row, count, "ranks")]))
    if row.has("scores"):
        ways.append(ordered_pairs(_numbers(row, count, "scores")))
    if any({(b, a) for a, b in other}.intersection(ways[0]) for other in ways[1:]):
        raise Unusable("whose scores, ranks or verdicts contradict each other")
    return ways[0]


def check_scores(row: Row) -> None:
    """Equal scores do not contradict a choice."""
    for chosen, rejected in SCORES:
        if chosen in row.cells and rejected in row.cells and row.number(chosen) < row.number(rejected):
            raise Unusable("whose scores contradict `chosen`")


def _numbers(row: Row, count: int, *columns: str) -> list[float]:
    values = row.listed(*columns)
    if len(values) != count or not all(isinstance(value, int | float) and value == value for value in values):
        raise row.error(f"{columns[0]!r} should be {count} numbers, not {values!r:.60}.")
    return values
