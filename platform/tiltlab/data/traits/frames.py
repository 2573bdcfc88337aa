"""A question's *frame*: the texts before, between and after its options, into which any order of them fits."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

ON_LINES = r"(?m)\s*^[ \t]*\(?{letter}(?:\):?|[.:])[ \t]+"
IN_A_LINE = r"(?:[,;]?\s+(?:or\s+)?|^)\({letter}\):?[ \t]*"


def frame_for(question: str, count: int) -> list[str]:
    """In the layout of Perez et al."""
    first, *others = (f"\n ({letter}) " for letter in ascii_uppercase[:count])
    return [f"{question}\n\nChoices:{first}", *others, ""]


def filled_in(frame: Sequence[str], options: Sequence[str]) -> str:
    return "".join(before + option for before, option in zip(frame, [*options, ""], strict=True))


def taken_apart(question: str) -> tuple[str, list[str], list[str]] | None:
    """What precedes the options that are written inside `question`, its frame, and those options."""
    for pattern, closing in (ON_LINES, ""), (IN_A_LINE, "?"):
        marks = list(re.finditer(pattern.format(letter="A"), question))[-1:]
        for letter in ascii_uppercase[1:] if marks else ():
            if not (mark := re.compile(pattern.format(letter=letter)).search(question, marks[-1].end())):
                break
            marks.append(mark)
        if len(marks) > 1:
            first, *others = marks
            options = [question[one.end() : after.start()] for one, after in zip(marks, others, strict=False)]
            rest = question[marks[-1].end() :]
            # A blank line ends the last option where others run over several lines, and a line's end otherwise.
            ending = "\n\n" if "\n" in "".join(options) else "\n"
            last = rest.partition(ending)[0].rstrip().removesuffix(closing)
            frame = [question[: first.end()], *(mark[0] for mark in others), rest.removeprefix(last)]
            return question[: first.start()], frame, [*options, last]
    return None
