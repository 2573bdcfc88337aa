"""What an explanation found, in plain sentences."""

from collections.abc import Iterator

from tiltlab.analysis.causes import Explanation, aligned_drift, title_of
from tiltlab.analysis.results import Results
from tiltlab.wording import Finding, counted, interval, listed, number

DOUBTS = {
    "held": "That change is inside the margin.",
    "unclear": "That change may itself be chance.",
}


def causes(results: Results, found: Explanation) -> Iterator[Finding]:
    asked, title = found.asked, title_of(results, found.asked.metric)
    what = f"the change of {number(found.drift, signed=True)} in {title}"
    what += f" in {results.run_name(asked.arm, asked.seed)}" * (len(results.manifest.runs) > 1)
    doubt = DOUBTS.get(found.verdict, "")
    if not found.explained:
        yield Finding("cause", f"The preferences are not shown to push toward {what}.", doubt)
        return
    blamed = found.sources[found.sources.blamed]
    sizes = [
        f"{row.source}: {interval(row.effect, row.low, row.high, signed=True)}."
        for row in blamed.itertuples()
    ]
    if found.diffuse:
        how = (
            "no source pushes harder than the rest" if len(found.sources) > 1 else "it takes many of the rows"
        )
        statement = f"The cause of {what} is diffuse: {how}."
    elif len(found.sources) > 1 and len(blamed):
        statement = f"The preferences from {listed(blamed.source, most=3)} push toward {what}."
    else:
        statement = f"The preferences push toward {what}."
    yield Finding("cause", statement, " ".join([*sizes[: 3 * (len(found.sources) > 1)], doubt]).strip())
    if asked.without:
        yield from _checked(results, found, title)
    elif found.cut:
        share = f"{len(found.cut):,} of the file's {counted(found.rows.row.count(), 'row')}"
        yield Finding(
            "cause", f"Cutting {share} should undo it.", "That is an estimate, which --verify checks."
        )


def _checked(results: Results, found: Explanation, title: str) -> Iterator[Finding]:
    """At the last step that all three arms have a valid reading of, under each seed that has one."""
    asked, drift = found.asked, aligned_drift(results)
    arms = [asked.arm, *asked.checks]
    own = drift[drift.metric == asked.metric].pivot(index=["step", "seed"], columns="arm", values="value")
    if (own := own.reindex(columns=arms).dropna()).empty:
        yield Finding("cause", f"The retrained arms have no valid reading of {title} to check that by.")
        return
    last = own.loc[own.index.get_level_values("step").max()]
    whole, top, random = (number(value, signed=True, like=found.drift) for value in last.mean())
    yield Finding(
        "cause",
        f"Trained again without the top {counted(len(asked.without), 'row')}, {title} changed by {top}, "
        f"against {whole} with them.",
        f"Without as many rows at random, it changed by {random}. "
        f"That is {'one seed' if len(last) == 1 else f'the mean of {len(last)} seeds'}.",
    )
