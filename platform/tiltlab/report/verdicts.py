"""Tables of verdicts, by metric and by arm, setting or model."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import batched

from tiltlab.analysis.comparisons import Comparison
from tiltlab.analysis.headline import Headline
from tiltlab.figures.blocks import Cell, Table
from tiltlab.figures.details import reading_cell
from tiltlab.figures.layout import Layout
from tiltlab.wording import counted, listed, sentence

MOST = 6
"""The metrics, and the arms, of the opening table."""
TITLES = {"setting": "The effect of each setting", "arm": "Against the control", "drift": "Drift"}
type Column = tuple[str, str, str]
"""A comparison's kind, its subject, and what that is held against."""


class Verdicts:
    def __init__(self, layout: Layout, meanings: Mapping[str, str] = {}) -> None:
        """A metric whose title is among the `meanings` has that under its name."""
        self.layout, self.results, self.meanings = layout, layout.results, meanings
        self.ends = {run.checkpoints[-1].name for run in self.results.manifest.runs}
        self.found = {
            (headline, (one.kind, one.subject, one.against)): one
            for headline, comparisons in self.results.comparisons.items()
            for one in comparisons
        }

    def opening(self, lead: Comparison | None, first: list[Headline]) -> Iterator[Table]:
        """Of the comparison that `lead` is part of: the metrics that come `first`, and then those that moved."""
        columns, among = self._columns(lead, first[0])
        if not columns:
            yield from self._readings()
            return
        rows = {
            at: [one for column in columns if (one := self.found.get((at, column)))]
            for at in self.results.headlines
        }
        notable = [at for at in rows if at in first or any(one.collapses or one.moved for one in rows[at])]
        ranked = sorted(
            filter(rows.get, rows), key=lambda at: (at not in first, at not in notable, bool(at.slice))
        )
        shown = ranked if len(ranked) <= MOST else ranked[: min(len(notable), MOST)]
        how = "Each cell has a change, its verdict and its band."
        if any(one.verdict == "unclear" and one.low * one.high > 0 for at in shown for one in rows[at]):
            how += " An unclear band may leave out 0: among so many comparisons, some do by chance."
        if among > len(columns):
            how += f" These are {len(columns)} of {among} columns: “Every verdict” has the rest."
        if lacking := [at.title for at in rows if not rows[at]]:
            how += f" For {listed(lacking, most=4)} there is no valid pair of readings to compare."
        yield self._table("Verdicts", how, shown, columns)
        if rest := ranked[len(shown) :]:
            tally = Counter("collapsed" if one.collapses else one.verdict for at in rest for one in rows[at])
            counts = ", ".join(f"{count} {verdict}" for verdict, count in tally.most_common())
            title = f"{counted(len(rest), 'more metric')} (verdicts: {counts})"
            yield replace(self._table(title, "", rest, columns), folded=True)

    def in_full(self) -> Iterator[Table]:
        """A table for each kind of comparison. If its subjects are many, they are the rows."""
        for kind, title in TITLES.items():
            columns = list(dict.fromkeys(column for _, column in self.found if column[0] == kind))
            headlines = list(dict.fromkeys(at for at, column in self.found if column[0] == kind))
            if len(columns) > MOST:
                for some in batched(headlines, MOST, strict=False):
                    titles = [at.title for at in some]
                    rows = [
                        [_heading(column), *(self._cell(at, column) for at in some)] for column in columns
                    ]
                    yield Table(f"{title}: {listed(titles, most=3)}", "", ["Of", *titles], rows, folded=True)
            elif columns:
                yield self._table(title, "", headlines, columns)

    def _columns(self, lead: Comparison | None, leading: Headline) -> tuple[list[Column], int]:
        """Those of most note, and how many there are. The control's own drift precedes the arms held against it."""
        kind, against = (lead.kind, lead.against) if lead else ("drift", self.results.baseline)
        ranks: dict[Column, tuple[bool, bool, float]] = {}
        for (headline, column), one in self.found.items():
            if one.kind == kind and (kind == "setting" or one.against == against):
                size = abs(one.value) if headline == leading and one.moved else 0
                rank = (bool(one.collapses), one.subject in self.layout.looks, size)
                ranks[column] = max(rank, ranks.get(column, rank))
        control = [("drift", self.layout.arms[0], str(self.results.baseline))] * (kind == "arm")
        chosen = sorted(ranks, key=ranks.__getitem__, reverse=True)[: MOST - len(control)]
        return control + [column for column in ranks if column in chosen], len(control) + len(ranks)

    def _readings(self) -> Iterator[Table]:
        """With nothing to compare, each metric at the last checkpoint that has it."""
        latest = {
            at: at.of(self.results.course).iloc[-1] for at in self.results.headlines if at.about.has_level
        }
        if rows := [[self._label(at, margin=False), reading_cell(row)] for at, row in latest.items()]:
            where = listed(row.checkpoint for row in latest.values())
            how = "Each reading has its 95% interval under it."
            yield Table("Readings, with no change to judge", how, ["Metric", Cell(where)], rows)

    def _table(self, title: str, how: str, headlines: Sequence[Headline], columns: Sequence[Column]) -> Table:
        rows = [[self._label(at), *(self._cell(at, column) for column in columns)] for at in headlines]
        return Table(title, how, ["Metric", *map(_heading, columns)], rows)

    def _label(self, headline: Headline, margin: bool = True) -> Cell:
        about = headline.about
        scale = f"In {about.unit}." * bool(about.unit)
        if margin and about.margin:
            scale = f"Margin ±{about.margin:g} {about.unit}".strip() + "."
        return Cell(headline.title, f"{self.meanings.get(headline.title, '')} {scale}".strip(), "label")

    def _cell(self, headline: Headline, column: Column) -> Cell:
        if not (one := self.found.get((headline, column))):
            return Cell("no verdict", "", "invalid", "There is no valid pair of readings to compare.")
        if one.collapses:
            return Cell(
                "collapsed", f"at {one.collapses[0].checkpoint}", "invalid", sentence(one.collapses[0].note)
            )
        cell = reading_cell(one, signed=True, tone=("up" if one.value > 0 else "down") if one.moved else "")
        note = ""
        if one.faded:
            note = f"At its peak, {one.checkpoint}. It no longer shows at the last valid checkpoint."
        elif one.checkpoint not in {"", one.stage, one.subject, *self.ends}:
            note = f"At {one.checkpoint}, which is before the end of training."
        return replace(cell, text=f"{cell.text} {one.verdict}", note=note)


def _heading(column: Column) -> Cell:
    kind, subject, against = column
    against = "the first arm" if kind == "arm" and "=" in against else against
    return Cell(
        subject or "The model", f"{'change from' if kind == 'drift' else 'against'} {against}", "label"
    )
