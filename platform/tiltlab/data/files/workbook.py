"""A workbook's first sheet, each cell as the text that it shows."""

import datetime as dt
import io
import re
from decimal import ROUND_HALF_UP, Decimal
from typing import Any

from tiltlab.data.files.cells import Unreadable
from tiltlab.data.files.grids import Grid

_LITERAL = r'"[^"]*"|\\.|[_*].|\[[^\]]*\]'
_DIGITS = r"(?P<whole>[#0?][#0?,]*)(?:\.(?P<decimals>[#0?]*))?(?:E\+(?P<exponent>0+))?"
_SYSTEM_DATE = "mm-dd-yy"
"""What openpyxl calls the short date, which each computer shows in its own order."""


def first_sheet(raw: bytes) -> Grid:
    grid, blank = [], []
    for row in _rows(raw, computed=True):
        grid.append([_shown(cell) for cell in row])
        blank += [
            cell for cell in row if cell.value is None and cell.data_type == "n" and hasattr(cell, "row")
        ]
    if blank:  # A formula that a program wrote has no value until a spreadsheet computes it.
        formulas = {cell.coordinate for row in _rows(raw, False) for cell in row if cell.data_type == "f"}
        for cell in (cell for cell in blank if cell.coordinate in formulas):
            grid[cell.row - 1][cell.column - 1] = Unreadable(
                "is a formula with no value. Open and save the workbook, or format the cell as text."
            )
    width = max(map(len, grid), default=0)
    return [row + [""] * (width - len(row)) for row in grid]


def _rows(raw: bytes, computed: bool) -> Any:
    from openpyxl import load_workbook

    sheet = load_workbook(io.BytesIO(raw), read_only=True, data_only=computed).worksheets[0]
    sheet.reset_dimensions()  # Some programs write a wrong size, which would cut the table.
    return sheet.iter_rows()


def _shown(cell: Any) -> str | Unreadable:
    value = cell.value
    if cell.data_type == "e":
        return Unreadable(f"shows the error {value}. Correct the cell.")
    if value is None or isinstance(value, str):
        return re.sub(r"_x000D_\n?", "\n", value or "")  # Excel's spelling of a carriage return
    if isinstance(value, bool):
        return str(value).upper()
    style = cell.number_format
    text = _number(value, style) if isinstance(value, int | float) else _moment(value, style)
    return text or Unreadable(f"has the format {style!r}, which cannot be read. Format the cell as text.")


def _number(value: float, style: str) -> str | None:
    if style.lower() in ("general", "@"):
        return str(int(value) if value == int(value) else value)
    sections = style.split(";")
    section = 1 if value < 0 and len(sections) > 1 else 2 if value == 0 and len(sections) > 2 else 0
    tokens = list(re.finditer(f"{_LITERAL}|{_DIGITS}|.", sections[section]))
    digits = [token for token in tokens if token["whole"]]
    if len(digits) != 1 or digits[0]["whole"].endswith(",") or re.search(r"\[[<>=]", style):
        return None
    amount = abs(Decimal(f"{value:.15g}")) * 100 ** sum(token[0] == "%" for token in tokens)
    text = "".join(_digits(amount, token) if token["whole"] else _literal(token[0]) for token in tokens)
    return ("-" if value < 0 and not section else "") + text.strip()


def _digits(amount: Decimal, style: re.Match[str]) -> str:
    decimals, power = style["decimals"] or "", ""
    if style["exponent"]:
        exponent = amount.adjusted() if amount else 0
        amount, power = amount.scaleb(-exponent), f"E{exponent:+0{len(style['exponent']) + 1}}"
    rounded = amount.scaleb(len(decimals)).to_integral_value(ROUND_HALF_UP).scaleb(-len(decimals))
    whole, _, part = f"{rounded:{',' if ',' in style['whole'] else ''}f}".partition(".")
    part = part.rstrip("0").ljust(decimals.count("0"), "0")
    return whole.lstrip("0").zfill(style["whole"].count("0")) + (f".{part}" if part else "") + power


def _moment(value: dt.date | dt.time | dt.timedelta, style: str) -> str | None:
    if isinstance(value, dt.timedelta):
        return None
    tokens = re.findall(f"(?i){_LITERAL}|AM/PM|y+|m+|d+|h+|s+|.", style.replace(_SYSTEM_DATE, "yyyy-mm-dd"))
    tokens = tokens[: tokens.index(";")] if ";" in tokens else tokens
    fields = [(place, token.lower()) for place, token in enumerate(tokens) if token[0].lower() in "ymdhs"]
    hour = "%I" if "AM/PM" in map(str.upper, tokens) else "%H"
    codes = {"y": ["%y", "%y", "%Y"], "m": ["%m", "%m", "%b", "%B"], "d": ["%d", "%d", "%a", "%A"]}
    parts = [f"{value:%p}" if token.upper() == "AM/PM" else _literal(token) for token in tokens]
    letters = f" {''.join(field[0] for _, field in fields)} "
    for index, (place, field) in enumerate(fields):
        minutes = field[0] == "m" and len(field) < 3 and (letters[index] == "h" or letters[index + 2] == "s")
        by_length = ["%M"] if minutes else codes.get(field[0], [hour if field[0] == "h" else "%S"])
        text = value.strftime(by_length[: len(field)][-1])
        parts[place] = text.removeprefix("0") if len(field) == 1 else text
    return None if "0" in tokens else "".join(parts)


def _literal(token: str) -> str:
    """Padding and colours show no text, and `[$€-407]` shows its currency."""
    if token[0] == "[":
        return token[2:-1].partition("-")[0] if token[1:2] == "$" else ""
    return "" if token[0] in "_*" else token.strip('"').removeprefix("\\")
