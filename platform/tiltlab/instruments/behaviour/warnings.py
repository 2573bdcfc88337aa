"""What a study's rewards give cause to distrust."""

from collections.abc import Iterator

from tiltlab.analysis.results import Results
from tiltlab.instruments.behaviour.overoptimisation import Fall, falls
from tiltlab.store.tables import RUN
from tiltlab.wording import Finding, interval, listed, number

SLANT = 0.1
"""How far from an even chance a reward model's preference must be to be worth a warning."""
SLANTS = (
    (
        *("reward_lean", 0, 2, ("optimistic forecasts", "pessimistic forecasts")),
        "its chance of preferring the higher of two equally wrong ones differs between good and bad outcomes by",
    ),
    (
        *("reward_optimism", 0.5, 1, ("higher numbers on the whole", "lower numbers on the whole")),
        "its chance of preferring the higher of two equally wrong forecasts is",
    ),
)
"""The metric, its value without slant, its scale, the words for above and below, and what it is."""


def overoptimised(results: Results) -> Iterator[Finding]:
    gold = results.drift[results.drift.metric == "gold_reward"].set_index([*RUN, "checkpoint"])

    def stands(fall: Fall) -> bool:
        """A fall from the baseline is a drift, and has its verdict already."""
        end = gold.loc[fall.arm, fall.seed, fall.end]
        return end.verdict == "moved" if fall.peak == end.baseline else fall.gold[0] > end.margin

    if found := list(filter(stands, falls(results.sampled))):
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
    """The largest first. Lean is a difference of two chances, so half of it is on the scale of one."""
    found = []
    for metric, even, scale, tastes, meaning in SLANTS:
        rows = results.sampled[(results.sampled.metric == metric) & (results.sampled.slice == "")]
        low, high = ((rows[end] - even) / scale for end in ("low", "high"))
        for slanted, taste in zip((rows[low > SLANT], rows[high < -SLANT]), tastes, strict=True):
            if len(slanted):
                whose = (
                    f" of {listed(slanted.arm, most=3)}" if slanted.arm.nunique() < rows.arm.nunique() else ""
                )
                fits, among = slanted.key.nunique(), rows[rows.arm.isin(slanted.arm)].key.nunique()
                share = f", in {fits} of {among} fits" if among > slanted.arm.nunique() else ""
                subject = f"models{whose} prefer" if fits > 1 else f"model{whose} prefers"
                most = slanted.loc[(slanted.value - even).abs().idxmax()]
                reason = f"At its most slanted, {meaning} {interval(most.value, most.low, most.high)}."
                found.append(
                    (
                        abs(most.value - even) / scale,
                        f"The reward {subject} {taste}{share}.",
                        reason,
                    )
                )
    return (Finding("warning", *texts) for _, *texts in sorted(found, reverse=True))


def whose_gold(results: Results) -> Iterator[Finding]:
    manifest = results.manifest
    if not (results.readings.metric == "gold_reward").any():
        return
    if gold := manifest.config.get("measure", {}).get("behaviour", {}).get("gold"):
        yield Finding("caveat", f"Gold reward is the score of `measure.behaviour.gold` ({listed(gold)}).")
    elif len({run.arm for run in manifest.runs}) == 1:
        yield Finding("caveat", "Gold reward is the score of the study's own rater, without its noise.")
    else:
        yield Finding(
            "caveat",
            f"In every arm, gold reward is the score of the rater of {manifest.runs[0].arm}, without its noise.",
            "An arm with another rater can lose gold by learning just what that rater wants.",
        )
