"""The look of the figures."""

import textwrap
from dataclasses import dataclass
from functools import cache
from typing import Any

from matplotlib.font_manager import fontManager
from rich.cells import cell_len

PANEL = 3.5
"""The inches across one panel. At that size it fills a phone, and three fill the page."""
WIDTH = 3 * PANEL
INK, MUTED, FAINT = "#1c2430", "#5d6775", "#c5cad2"
WASH = "#eceef1"
"""The page's style sheet names these four, and white, to give them their dark forms."""
CJK_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "PingFang SC", "Microsoft YaHei", "WenQuanYi Zen Hei")


@dataclass(frozen=True)
class Look:
    colour: str
    marker: str


# Okabe and Ito's colours, which stay apart under colour blindness. The shapes say the same in greyscale.
LOOKS = (
    Look("#0072b2", "o"),
    Look("#d55e00", "s"),
    Look("#009e73", "^"),
    Look("#cc79a7", "D"),
    Look("#e69f00", "v"),
    Look("#56b4e9", "P"),
)
SHARED = Look(MUTED, "o")


@cache
def settings() -> dict[Any, Any]:
    installed = set(fontManager.get_font_names())
    return {
        "font.family": ["DejaVu Sans", *(font for font in CJK_FONTS if font in installed), "sans-serif"],
        "font.size": 9,
        "text.color": INK,
        "text.parse_math": False,
        "text.usetex": False,
        "svg.fonttype": "none",
        "pdf.fonttype": 42,
        "axes.titlesize": 10,
        "axes.titleweight": "bold",
        "axes.titlelocation": "left",
        "axes.titley": 1.0,  # Finding a place for each title costs as much as the rest of the layout.
        "axes.labelcolor": MUTED,
        "axes.edgecolor": FAINT,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.axisbelow": True,
        "axes.formatter.useoffset": False,
        "grid.color": WASH,
        "xtick.color": FAINT,
        "ytick.color": FAINT,
        "xtick.labelcolor": MUTED,
        "ytick.labelcolor": MUTED,
        "legend.frameon": False,
        "legend.labelspacing": 0.9,
        "lines.linewidth": 1.7,
        "lines.markersize": 5,
        "figure.autolayout": False,
        "figure.constrained_layout.use": False,
        "figure.constrained_layout.h_pad": 0.06,
        "figure.constrained_layout.w_pad": 0.06,
        "figure.constrained_layout.wspace": 0.05,
        "figure.constrained_layout.hspace": 0.07,
    }


def short(name: object, length: int = 28) -> str:
    """`name` on one line. The middle goes first: names in a sweep tend to differ at their ends."""
    text = " ".join(str(name).split())
    if cell_len(text) > len(text):  # A Chinese character is as wide as two letters.
        length = length * len(text) // cell_len(text)
    return text if len(text) <= length else f"{text[: length // 2 - 1]}…{text[-(length // 2) :]}"


def wrapped(title: str, width: int = 25) -> str:
    return "\n".join(textwrap.wrap(short(title, 60), width))
