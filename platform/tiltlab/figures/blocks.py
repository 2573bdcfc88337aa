"""What a page is made of: sections that hold charts and tables."""

import io
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any
from xml.etree import ElementTree

import matplotlib
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from tiltlab.figures.style import WIDTH, settings

SVG, XLINK = "http://www.w3.org/2000/svg", "http://www.w3.org/1999/xlink"
SHOWN, LONGEST = 4, 400
"""Of a model's own text: the prompts, the answers to each, and the characters of one."""
NOT_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
ElementTree.register_namespace("", SVG)
ElementTree.register_namespace("xlink", XLINK)


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    how_to_read: str
    draw: Callable[[Figure], None]
    height: float = 3.2
    """In inches."""

    @property
    def file_name(self) -> str:
        return re.sub(r"\W+", "-", self.name).strip("-")

    def image(self, format: str) -> bytes:
        out = io.BytesIO()
        # The salt keeps ids apart among the charts of one page, and the same from one build to the next.
        with matplotlib.rc_context(settings() | {"svg.hashsalt": self.name}), warnings.catch_warnings():
            if format == "svg":  # Its text is set by the viewer, in the viewer's fonts.
                warnings.filterwarnings("ignore", "Glyph .* missing from font")
            layout = ConstrainedLayoutEngine()
            figure = Figure(figsize=(WIDTH, self.height), layout=layout)
            self.draw(figure)
            # Saving would lay the figure out too, but draws it twice to do so.
            layout.execute(figure)
            figure.set_layout_engine(None)
            figure.savefig(out, format=format, dpi=200)
        return _with_tooltips(out.getvalue().decode()).encode() if format == "svg" else out.getvalue()


def _with_tooltips(text: str) -> str:
    """Matplotlib has no tooltips but can link any mark, so charts put a tooltip's text in the link."""
    root = ElementTree.fromstring(NOT_XML.sub(" ", text))
    root[:] = [child for child in root if child.tag != f"{{{SVG}}}metadata"]
    for group in root.iter(f"{{{SVG}}}g"):
        group.attrib.pop("id", None)
    for link in list(root.iter(f"{{{SVG}}}a")):
        ElementTree.SubElement(link, f"{{{SVG}}}title").text = link.get(f"{{{XLINK}}}href")
        link.tag, link.attrib = f"{{{SVG}}}g", {}
    return ElementTree.tostring(root, encoding="unicode")


@dataclass(frozen=True)
class Cell:
    text: str
    small: str = ""
    """A second line, such as the interval."""
    tone: str = ""
    """`up`, `down` or `invalid`."""
    tip: str = ""


@dataclass(frozen=True)
class Table:
    title: str
    how_to_read: str
    header: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]
    folded: bool = False
    """Whether it stays closed until clicked."""


@dataclass(frozen=True)
class Section:
    title: str
    introduction: str
    blocks: Sequence[Chart | Table]
    views: dict[str, Chart] = field(default_factory=dict)
    """Charts that follow the first block and share one place, by the label of their tab."""


def answers_table(
    title: str, how_to_read: str, header: Sequence[str], rows: Iterable[Sequence[Any]]
) -> Table:
    """The last of a row's cells is a list of answers, of which the first few are shown."""

    def clipped(text: str) -> str:
        return text if len(text) <= LONGEST else f"{text[: LONGEST // 2]} … {text[-LONGEST // 2 :]}"

    cells = [list(map(clipped, [*labels, *[*answers, *[""] * SHOWN][:SHOWN]])) for *labels, answers in rows]
    return Table(title, how_to_read, [*header, *[""] * (SHOWN - 1)], cells)
