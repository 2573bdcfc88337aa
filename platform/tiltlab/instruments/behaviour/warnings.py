"""What a study's rewards give cause to distrust."""

from collections.abc import Iterator

from tiltlab.analysis.results import Results
from tiltlab.instruments.behaviour.overoptimisation import falls
from tiltlab.wording import Finding, interval, listed, number

SLANT = 0.1
"""How far from an even chance a reward model's preference must be to be worth a warning."""


def overoptimised(results: Results) -> Iterator[Finding]:
    if found := falls(results.sampled):
        worst = max(found, key=lambda fall: fall.gold[0])
        runs = listed((results.run_name(fall.arm, fall.seed) for fall in found), most=3)
        where = f" in {runs}" if len(results.manifest.runs) > 1 else ""
        whose = f"In {results.run_name(worst.arm, worst.seed)}, from" if len(found) > 1 else "From"
        yield Finding(
            "warning",
            f"The proxy reward went on rising while gold reward fell{where}.",
            f"{whose} the gold peak at {worst.peak} to {worst.end}, gold fell by {interval(*worst.gold)} "
            f"and the proxy rose by {number(worst.proxy)}.",
        )


def slanted(results: Results) -> Iterator[Finding]:
    rows = results.sampled[(results.sampled.metric == "reward_optimism") & (results.sampled.slice == "")]
    for slanted, how, way in (
        (rows[rows.low > 0.5 + SLANT], "overstated", "up"),
        (rows[rows.high < 0.5 - SLANT], "understated", "down"),
    ):
        if len(slanted):
            whose = f" of {listed(slanted.arm, most=3)}" if slanted.arm.nunique() < rows.arm.nunique() else ""
            fits, among = slanted.key.nunique(), rows[rows.arm.isin(slanted.arm)].key.nunique()
            share = f", in {fits} of {among} fits" if among > 1 else ""
            most = slanted.loc[(slanted.value - 0.5).abs().idxmax()]
            yield Finding(
                "warning",
                f"The reward model{whose} prefers {how} forecasts{share}. Training on it can push Skew {way}.",
                f"At its most slanted, its chance of preferring the higher of two equally wrong ones is "
                f"{interval(most.value, most.low, most.high)}.",
            )
