"""Tables as CSV text that is safe to open in a spreadsheet."""

import re

import pandas as pd

FORMULA = re.compile(r"^(?=\s*[=+\-@＝＋－＠]|[\t\r])")


def csv_text(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    texts = table.select_dtypes(include=["str", "object"])
    safe = {name: texts[name].replace(FORMULA, "'", regex=True) for name in texts}
    # With both characters as the line's end, a lone carriage return in a cell is quoted too.
    return table.assign(**safe).to_csv(index=False, lineterminator="\r\n")
