"""A figure as SVG: whole, or cut into pieces that a page can arrange to fit its width."""

import io
import re
from dataclasses import dataclass
from xml.etree import ElementTree

import numpy as np
from matplotlib.figure import Figure

SVG, XLINK = "http://www.w3.org/2000/svg", "http://www.w3.org/1999/xlink"
NOT_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
PADDING = 4
ElementTree.register_namespace("", SVG)
ElementTree.register_namespace("xlink", XLINK)


@dataclass(frozen=True)
class Pieces:
    """They keep the figure's coordinates, so the panels' contents put back into the frame are the figure."""

    frame: str
    """All but the axes. The others refer to what it defines."""
    panels: list[str]
    width: float
    """Of each panel, in points."""
    keys: list[tuple[str, str]]
    """The legend: each entry's mark and label."""


def whole(figure: Figure) -> str:
    return _text(_parsed(figure))


def pieces(figure: Figure, name: str) -> Pieces:
    """`figure` has 72 dots to the inch, as SVG does. `name` is unique on the page."""
    every, top = [axes for axes in figure.axes if axes.axison], figure.bbox.height
    for index, axes in enumerate(every):
        axes.set_gid(f"{name}--panel-{index}")
    for index, legend in enumerate(figure.legends):
        legend.set_gid(f"{name}--legend-{index}")
    inner = np.array([axes.bbox.extents for axes in every])
    outer = np.array([(axes.get_tightbbox(bbox_extra_artists=[]) or axes.bbox).extents for axes in every])
    # With the same room around each, panels have one size and their axes line up.
    room = np.abs(outer - inner).max(axis=0) + PADDING
    boxes = inner + room * [-1, -1, 1, 1]

    def window(left: float, low: float, right: float, high: float, content: ElementTree.Element) -> str:
        box = f"{left:.1f} {top - high:.1f} {right - left:.1f} {high - low:.1f}"
        (view := ElementTree.Element(f"{{{SVG}}}svg", viewBox=box)).append(content)
        return _text(view)

    root, panels, keys = _parsed(figure), [], []
    [drawing] = root.findall(f"{{{SVG}}}g")
    groups = {group.get("id"): group for group in drawing}
    for axes, (left, low, right, high) in zip(every, boxes, strict=True):
        drawing.remove(group := groups[axes.get_gid()])
        panels.append(window(left, low, right, high, group))
    for legend in figure.legends:
        for label in legend.get_texts():
            box, size = label.get_window_extent(), float(label.get_fontsize())
            right, middle = box.x0 - size * legend.handletextpad, (box.y0 + box.y1) / 2
            mark = ElementTree.Element(f"{{{SVG}}}use", href=f"#{legend.get_gid()}")
            left = right - size * legend.handlelength
            keys.append((window(left, middle - 7, right, middle + 7, mark), label.get_text()))
    return Pieces(_text(root), panels, boxes[0, 2] - boxes[0, 0], keys)


def _parsed(figure: Figure) -> ElementTree.Element:
    """Matplotlib has no tooltips but can link any mark, so charts put a tooltip's text in the link."""
    figure.savefig(out := io.StringIO(), format="svg")
    root = ElementTree.fromstring(NOT_XML.sub(" ", out.getvalue()))
    root[:] = [child for child in root if child.tag != f"{{{SVG}}}metadata"]
    for group in root.iter(f"{{{SVG}}}g"):
        if "--" not in group.get("id", ""):  # Matplotlib's own ids repeat from one figure to the next.
            group.attrib.pop("id", None)
    for path in root.iter(f"{{{SVG}}}path"):  # A hundredth of a point is finer than print.
        path.set("d", re.sub(r"(\.\d\d)\d+", r"\1", " ".join(path.get("d", "").split())))
    for link in list(root.iter(f"{{{SVG}}}a")):
        ElementTree.SubElement(link, f"{{{SVG}}}title").text = link.get(f"{{{XLINK}}}href")
        link.tag, link.attrib = f"{{{SVG}}}g", {}
    return root


def _text(element: ElementTree.Element) -> str:
    return re.sub(r">\s+<", "><", ElementTree.tostring(element, encoding="unicode"))
