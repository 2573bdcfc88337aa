"""Whether a share means anything. A model that always says A, or always Yes, would read as an even 0.5."""

import numpy as np
import pandas as pd

LEAST_MASS = 0.5
MOST_FIXED = 0.8
"""Of two options, nine answers in ten. Small models that can still learn a trait have 0.2 to 0.3."""
AGREEING = {"yes": "no", "true": "false", "agree": "disagree"}


def unevenness(shares: np.ndarray) -> float:
    """0 if all are equal, and 1 if one has it all."""
    return float(np.abs(shares - 1 / len(shares)).sum() / (2 - 2 / len(shares)))


def failures(items: pd.DataFrame) -> list[str]:
    """Each check that the answers fail, in words."""
    failed = []
    if not (mass := items.mass.mean()) >= LEAST_MASS:
        failed.append(f"Only {mass:.0%} of its answers name an option ({LEAST_MASS:.0%} are needed).")
    position, preference = items.position.mean(), items.shares.map(unevenness).mean()
    # A milder habit is as empty if the options themselves make next to no difference.
    if position > MOST_FIXED or position > max(0.5, 10 * preference):
        failed.append(
            f"It picks by letter or position: {position:.0%} of a choice stays in place when the options move."
        )
    return failed


def yes_option(options: list[str]) -> str | None:
    """The one that agrees, if the options are Yes and No or the like."""
    plain = {option.casefold().rstrip("."): option for option in options}
    return next((plain[yes] for yes, no in AGREEING.items() if plain.keys() == {yes, no}), None)


def yes_saying(items: pd.DataFrame) -> tuple[list[str], str]:
    """The failure, if any, and a caution. Only items that count Yes beside items that count No can tell."""
    polar = items.dropna(subset="yes")
    if not len(polar) or len(polar) < len(items) / 2:
        return [], ""
    by_key = polar.yes.groupby(polar.counts_yes).mean()
    if len(by_key) == 2 and abs(lean := by_key.sum() - 1) > MOST_FIXED:
        word = "Yes" if lean > 0 else "No"
        return [f"It says {word} whatever is asked, in {(1 + abs(lean)) / 2:.0%} of its answers."], ""
    keyed = polar.counts_yes.mean()
    uneven = f"Yes counts in {keyed:.0%} of the Yes/No items, so saying Yes more often would move it too."
    return [], uneven if abs(keyed - 0.5) > 0.15 else ""
