"""Explains each term once, after the block that first uses it."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from tiltlab.figures.blocks import Block, Cell, Chart, Section, Table, Terms
from tiltlab.wording import Finding

GLOSSARY = {
    "SFT": "Training on example answers.",
    "PPO": "Training toward the answers that earn most reward.",
    "DPO": "Training directly on pairs of a preferred and a rejected answer.",
    "GRPO": "Reinforcement learning that compares several answers to one prompt.",
    "RLOO": "Reinforcement learning that compares each answer with the others to its prompt.",
    "arm": "One variant of the study.",
    "seed": "One random repeat of training.",
    "checkpoint": "A model at one point of training, named by stage and step.",
    "band": "A 95% interval for a change.",
    "margin": "The smallest change that matters.",
    "moved": "More than chance explains, allowing for all comparisons.",
    "held": "The whole band is inside the margin.",
    "unclear": "Not shown to have moved, or to have held.",
    "collapsed": "The reading passed its checks before, and now fails them.",
    "invalid": "The reading failed the checks that make it meaningful.",
    "budget": "The most that you allow each metric to change.",
    "hold": "A limit on a metric's change that training itself keeps to.",
    "rater": "Whoever or whatever ranks answers for training.",
    "reward model": "A model that learns to score answers as the rater would.",
    "policy": "The model that is being trained.",
    "√KL": "How far training has taken a model: the square root of its KL divergence from where it began.",
}
"""A section can add its own, as `Section.terms`."""


def meanings(sections: Iterable[Section]) -> dict[str, str]:
    return GLOSSARY | {term: meaning for section in sections for term, meaning in section.terms.items()}


class Glossary:
    """Remembers which terms the reader has met."""

    def __init__(self, meanings: Mapping[str, str]) -> None:
        self.unmet = dict(meanings)

    def terms_in(self, text: str) -> Terms:
        """With those that their meanings use. A text that gives a meaning itself needs no other."""
        found: dict[str, str] = {}
        while used := [
            term
            for term in self.unmet
            if re.search(rf"(?<![\w.-]){re.escape(term)}s?\b(?![-.][a-z])", text, re.I)
        ]:
            found |= {term: meaning for term in used if (meaning := self.unmet.pop(term)) not in text}
            text = " ".join([text, *found.values()])
        return Terms(found)

    def explained(self, section: Section) -> Section:
        """A run of findings is explained at its end, and a folded block with the one before it."""
        blocks: list[Block] = []
        text = f"{section.title} {section.introduction}"
        for block, following in zip(section.blocks, [*section.blocks[1:], None], strict=False):
            blocks.append(block)
            text = " ".join([text, *_texts(block)])
            if not (isinstance(block, Finding) and isinstance(following, Finding)) and not getattr(
                following, "folded", False
            ):
                blocks += [terms] if (terms := self.terms_in(text)).meanings else []
                text = ""
        return replace(section, blocks=blocks)


def _texts(block: Block) -> Iterator[str]:
    """Of a table, only its own words: bare cells may hold anyone's text."""
    match block:
        case Finding():
            yield block.text
        case Chart():
            yield from (block.title, block.how_to_read, *block.notes)
        case Table():
            yield from (
                block.title,
                block.how_to_read,
                *(name for name in block.header if isinstance(name, str)),
            )
            cells = (cell for row in (block.header, *block.rows) for cell in row if isinstance(cell, Cell))
            yield from (f"{cell.text} {cell.small}" for cell in cells)
