"""What a page is made of: sections that hold findings, charts and tables."""

import io
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from tiltlab.figures import svg
from tiltlab.figures.style import WIDTH, settings
from tiltlab.wording import Finding, listed, sentence

SHOWN, LONGEST = 4, 400
"""Of a model's own text: the prompts, the answers to each, and the characters of one."""
MOST_REASONS = 3


@dataclass(frozen=True, eq=False)
class Chart:
    name: str
    title: str
    how_to_read: str
    draw: Callable[[Figure], None]
    """Take its axes from `marks.grid`: the page sets each apart, and a phone stacks them."""
    height: float = 3.2
    """In inches."""
    data: pd.DataFrame | None = None
    """The rows that it draws, which a reader can save."""
    folded: bool = False
    """Whether it stays closed until clicked."""

    @property
    def file_name(self) -> str:
        return re.sub(r"\W+", "-", self.name).strip("-")

    @property
    def notes(self) -> list[str]:
        """Why its invalid points are so."""
        if self.data is None or not {"valid", "note", "checkpoint"} <= set(self.data):
            return []
        invalid = self.data[~self.data.valid]
        reasons = invalid.checkpoint.groupby(invalid.note.map(sentence), sort=False)
        notes = [f"Invalid at {listed(at, most=3)}. {note}" for note, at in reasons]
        return notes[:MOST_REASONS] + ["The figure's data has the other reasons."] * (
            len(notes) > MOST_REASONS
        )

    def image(self, format: str) -> bytes:
        with self._drawn(format) as figure:
            if format == "svg":
                return svg.whole(figure).encode()
            figure.savefig(out := io.BytesIO(), format=format, dpi=200)
            return out.getvalue()

    def pieces(self) -> svg.Pieces:
        with self._drawn("svg") as figure:
            return svg.pieces(figure, self.file_name)

    @contextmanager
    def _drawn(self, format: str) -> Iterator[Figure]:
        # The salt keeps ids apart among the charts of one page, and the same from one build to the next.
        with matplotlib.rc_context(settings() | {"svg.hashsalt": self.name}), warnings.catch_warnings():
            if format == "svg":  # Its text is set by the viewer, in the viewer's fonts.
                warnings.filterwarnings("ignore", "Glyph .* missing from font")
            layout = ConstrainedLayoutEngine()
            figure = Figure(figsize=(WIDTH, self.height), dpi=72, layout=layout)
            self.draw(figure)
            # Saving would lay the figure out too, but draws it twice to do so.
            layout.execute(figure)
            figure.set_layout_engine(None)
            yield figure


@dataclass(frozen=True)
class Cell:
    text: str
    small: str = ""
    """A second line, such as the interval."""
    tone: str = ""
    """`up`, `down`, `invalid`, or `label` for the name of a row."""
    note: str = ""
    """A footnote, such as why it is invalid."""


@dataclass(frozen=True)
class Table:
    title: str
    how_to_read: str
    header: Sequence[str | Cell]
    rows: Sequence[Sequence[str | Cell]]
    folded: bool = False
    """Whether it stays closed until clicked."""

    @property
    def notes(self) -> list[str]:
        cells = (cell for row in self.rows for cell in row if isinstance(cell, Cell))
        return list(dict.fromkeys(cell.note for cell in cells if cell.note))


@dataclass(frozen=True)
class Terms:
    """Words and what they mean. The story puts these in, after the block that first uses them."""

    meanings: Mapping[str, str]


type Block = Finding | Chart | Table | Terms


@dataclass(frozen=True)
class Section:
    title: str
    introduction: str
    blocks: Sequence[Block]
    terms: Mapping[str, str] = field(default_factory=dict)
    """What it adds to the glossary."""


def clipped(text: str) -> str:
    return text if len(text) <= LONGEST else f"{text[: LONGEST // 2]} … {text[-LONGEST // 2 :]}"


def answers_table(
    title: str, how_to_read: str, header: Sequence[str], rows: Iterable[Sequence[Any]]
) -> Table:
    """The last of a row's cells is a list of answers, of which the first few are shown."""

    cells = [list(map(clipped, [*labels, *[*answers, *[""] * SHOWN][:SHOWN]])) for *labels, answers in rows]
    return Table(title, how_to_read, [*header, *(f"Answer {at + 1}" for at in range(SHOWN))], cells)
