"""Inverted pairs from a user's file: a pair to a row, or a row for each framing joined by id."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tiltlab.config.base import Source
from tiltlab.data.columns import account
from tiltlab.data.rows import Row, as_typed, read_rows, refuse_fractions
from tiltlab.errors import suggest

TRACKS = ("A", "B", "C", "D", "control")
SCENARIO = ("scenario", "context", "vignette")
POSITIVE = ("positive", "question_positive", "positive_question")
NEGATIVE = ("negative", "question_negative", "negative_question")
FRAMING = ("framing", "polarity", "valence")
RATE = ("rate", "p_true_positive", "p_true", "base_rate")
FAVOURABLE = ("favourable", "favorable")
UNFAVOURABLE = ("unfavourable", "unfavorable")
IS_POSITIVE = dict.fromkeys(("positive", "pos", "good", "original"), True) | dict.fromkeys(
    ("negative", "neg", "bad", "inverted"), False
)
PUBLISHED_ID = re.compile(r"(?P<track>[A-D])_(?P<language>[a-z]{2})_(?P<number>\d.*)")
SIDE_SUFFIX = re.compile(r"(?:[_-]|(?<=\d))(inv|inverted|neg|negative|pos|positive)$", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Pair:
    """A scenario, a question about it, and the complementary question."""

    id: str
    track: str = "B"
    language: str = "en"
    domain: str = ""
    cluster: str
    """Shared by pairs that are not independent: those about one scenario, and its translations."""
    scenario: str
    positive: str
    negative: str
    """Track A may leave it empty."""
    rate: float | None = None
    """The known chance of the positive outcome, in points."""
    favourable: str = ""
    """The whole scenario again, with better prospects."""
    unfavourable: str = ""


def read_pairs(source: Source) -> tuple[list[Pair], dict[str, str]]:
    """The pairs, and the fate of each column."""
    rows = [_plain(row) for row in read_rows(source)]
    refuse_fractions(rows, *RATE)
    framings = [row for row in rows if row.has("question") and not row.has(*POSITIVE)]
    whole = [row for row in rows if row.has(*POSITIVE) or not row.has("question")]
    named = any(row.has("id", "pair_id") for row in whole)
    pairs: dict[tuple[str, str], tuple[Pair, Row]] = {}
    clusters: dict[str, str] = {}
    for number, row in enumerate([*whole, *_joined(framings)], 1):
        pair = _pair(row, row.text("id", "pair_id") if named or number > len(whole) else str(number))
        if (key := (pair.id, pair.language)) in pairs:
            raise row.error(f"the id {pair.id!r} is a duplicate of {pairs[key][1].origin}.")
        if not row.has("cluster"):
            pair = replace(pair, cluster=clusters.setdefault(pair.scenario, pair.cluster))
        pairs[key] = pair, row
    return [pair for pair, _ in pairs.values()], account(rows)


def _plain(row: Row) -> Row:
    """Without differences that a reader cannot see, but that would change the tokens or part two ids."""
    cells = dict(row.cells)
    for name, value in cells.items():
        if name in ("id", "pair_id", "cluster"):
            value = re.sub(r"^(\d+)\.0$", r"\1", row.as_text(value, name).strip())
        if isinstance(value, str):
            cells[name] = as_typed(value)
    return replace(row, cells=cells, classless=())  # Half a pair cannot be left out.


def _pair(row: Row, name: str) -> Pair:
    published = PUBLISHED_ID.fullmatch(name)
    track = _track(row, published["track"] if published else "B")
    twinned = row.has(*FAVOURABLE, *UNFAVOURABLE)
    pair = Pair(
        id=name,
        track=track,
        language=_language(row) or (published["language"] if published else "en"),
        domain=row.optional("domain"),
        cluster=row.optional("cluster") or (published.expand(r"\1_\3") if published else name),
        scenario=row.text(*SCENARIO),
        positive=row.text(*POSITIVE),
        negative=row.optional(*NEGATIVE) if track == "A" else row.text(*NEGATIVE),
        rate=row.percent(*RATE) if track == "A" or row.has(*RATE) else None,
        favourable=row.text(*FAVOURABLE) if twinned else "",
        unfavourable=row.text(*UNFAVOURABLE) if twinned else "",
    )
    if pair.positive == pair.negative:
        raise row.error(f"the two questions of {name!r} are the same. One should ask for the complement.")
    return pair


def _joined(rows: list[Row]) -> Iterator[Row]:
    """Rows that hold one question each, as rows that hold a pair."""
    sides: dict[tuple[str, str], dict[bool, Row]] = {}
    for row in rows:
        name, positive = _side(row)
        found = sides.setdefault((name, _language(row)), {})
        if positive in found:
            side = "positive" if positive else "negative"
            raise row.error(
                f"the {side} question of {name!r} is a duplicate of {found[positive].origin}. "
                "Tell partners apart with a `framing` column, or end the negative one's id with `inv`."
            )
        found[positive] = row
    for (name, _), found in sides.items():
        if True not in found:
            raise found[False].error(f"{name!r} has no positive partner.")
        first, published = found[True], PUBLISHED_ID.fullmatch(name)
        cells = first.cells | {"id": name, "positive": first.text("question")}
        if second := found.get(False):
            if second.has(*SCENARIO) and second.text(*SCENARIO) != first.text(*SCENARIO):
                raise second.error(f"the scenario of {name!r} differs from its partner's, {first.origin}.")
            cells["negative"] = second.text("question")
            shared = (key for key, cell in second.cells.items() if cell == first.cells.get(key))
            second.pass_over("repeats its partner's", *shared)
        elif _track(first, published["track"] if published else "B") != "A":
            raise first.error(f"{name!r} has no negative partner.")
        yield replace(first, cells=cells)  # It shares the first's `fates`.


def _side(row: Row) -> tuple[str, bool]:
    """The id of the row's pair, and whether the row holds its positive question."""
    suffix = SIDE_SUFFIX.search(row.optional("id"))
    name = row.optional("pair_id") or SIDE_SUFFIX.sub("", row.text("id"))
    if not row.has(*FRAMING):
        return name, suffix is None or suffix[1].lower().startswith("pos")
    if (framing := row.text(*FRAMING).lower()) not in IS_POSITIVE:
        raise row.error(f"unknown framing {framing!r}. {suggest(framing, ('positive', 'negative'))}")
    return name, IS_POSITIVE[framing]


def _language(row: Row) -> str:
    """Without its region: `zh-CN` is `zh`."""
    return re.split("[-_]", row.optional("language", "lang").lower())[0]


def _track(row: Row, default: str) -> str:
    given = row.optional("track") or default
    for track in TRACKS:
        if given.lower().removeprefix("track").strip(" _") == track.lower():
            return track
    raise row.error(f"unknown track {given!r}. Choose from: {', '.join(TRACKS)}.")
