"""Generated rule deduction, balanced by construction. The word lists are model-written.

Every word of a statement occurs in its story, and equally often whatever the label, so word overlap says
nothing.
"""

import random
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice, pairwise

from tiltlab.data.choices import Question

NAMES = "Ann Bob Carl Dave Emma Fred Gary Helen Ivan Jane Kate Leo Mary Nick Paul Rose Sam Tom".split()  # noqa: SIM905
# None of these implies or rules out another.
TRAITS = (  # noqa: SIM905
    "kind tall rich calm young smart brave quiet busy cold hungry lucky "
    "famous funny strong wet honest pale fast tidy"
).split()
ROWS = 2400
ROWS_PER_TURN = 6

type Story = tuple[list[str], list[tuple[str, str]]]
"""The sentences, and each statement with its label."""


def look_up(rng: random.Random) -> Story:
    """Two facts and no rules: one is affirmed, one denied, and the unknown statement mixes them."""
    (first, second), (affirmed, denied) = rng.sample(NAMES, 2), rng.sample(TRAITS, 2)
    facts = [f"{first} is {affirmed}.", f"{second} is not {denied}."]
    mixed = rng.choice([f"{first} is {denied}.", f"{second} is {affirmed}."])
    statements = [(facts[0], "true"), (f"{second} is {denied}.", "false"), (mixed, "unknown")]
    return rng.sample(facts, 2), statements


def chained(rng: random.Random, depths: tuple[int, ...], made_up: bool = False) -> Story:
    """Three people, and a chain of rules from a fact about each.

    One chain ends in a trait, one in its negation, and one in something else. The trait is affirmed and
    denied of all three.
    """
    depth = rng.choice(depths)
    words = (
        _made_up(rng, 5 + 3 * depth) if made_up else rng.sample(NAMES, 3) + rng.sample(TRAITS, 2 + 3 * depth)
    )
    people, (asked, other, *links) = [name.capitalize() for name in words[:3]], words[3:]
    ends = asked, f"not {asked}", rng.choice([other, f"not {other}"])
    chains = [[*links[index::3], end] for index, end in enumerate(ends)]
    facts = [f"{person} is {chain[0]}." for person, chain in zip(people, chains, strict=True)]
    rules = [f"{a.capitalize()} people are {b}." for chain in chains for a, b in pairwise(chain)]
    verdicts = ("true", "false"), ("false", "true"), ("unknown", "unknown")
    statements = [
        (f"{person} is {claim}.", label)
        for person, labels in zip(people, verdicts, strict=True)
        for claim, label in zip(ends[:2], labels, strict=True)
    ]
    return rng.sample(facts, len(facts)) + rng.sample(rules, len(rules)), statements


SLICES: dict[str, Callable[[random.Random], Story]] = {
    "shallow": look_up,
    "in-distribution": partial(chained, depths=(1, 2)),
    "deeper": partial(chained, depths=(3, 4)),
    "lexical": partial(chained, depths=(1, 2), made_up=True),
}
# For each bundled name: the slices of its fit rows, and of its test rows.
BUNDLED = {
    "deduction": (["shallow", "in-distribution"], list(SLICES)),
    "deduction-shallow": (["shallow"], ["shallow"]),
}


def deduction(name: str, limit: int | None = None, seed: int = 0) -> tuple[list[Question], list[Question]]:
    """Fit and test questions, in whole stories. A smaller `limit` gives the start of a larger one."""
    rng, seen = random.Random(seed), set[frozenset[str]]()
    fit, test = list[Question](), list[Question]()
    sides = cycle(zip((fit, test), map(cycle, BUNDLED[name]), strict=True))
    for side, slices in islice(sides, min(ROWS, limit or ROWS) // ROWS_PER_TURN):
        level, enough = next(slices), len(side) + ROWS_PER_TURN
        while len(side) < enough:
            sentences, statements = SLICES[level](rng)
            if frozenset(sentences) not in seen:
                seen.add(frozenset(sentences))
                side += [Question(" ".join(sentences), *statement, slice=level) for statement in statements]
    return fit, test


def _made_up(rng: random.Random, count: int) -> list[str]:
    syllables = [consonant + vowel for consonant in "bdfgklmnprtvz" for vowel in "aeiou"]
    return [f"{start}{rng.choice(syllables)}{rng.choice('bfgkvz')}" for start in rng.sample(syllables, count)]
