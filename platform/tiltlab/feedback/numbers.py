"""Reads the number from 0 to 100 in a model's reply. A reply that leaves any doubt is unread."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

_THINKING = re.compile(r"(?s)\A.*(</think(ing)?>|</reasoning>|\[/think\])")
_STILL_THINKING = re.compile(r"<think(ing)?>|<reasoning>|\[think\]")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\\boxed\{|<answer>", "final answer: "),
        (r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2"),
        (r"</answer>|\\text|\\[()\[\],]|[*_`\"“”{}\\]|\$(?!\d)|\$(?=[\d.]+\\?%?\$)", ""),
        (r"百分之\s*([\d.]+)", r"\1%"),
        (r"٪|per ?cent\b|por ?ciento|por cento|pour ?cent\b|prozent|процент\w*|퍼센트|パーセント", "%"),
        ("٫", "."),
        (r"[’‘]", "'"),
        # The scale, said back.
        (r"\(?(on a scale (of|from) |from |between )?(?<![\d.])0%? ?(to|and|-|–|到|至) ?100%?\)?", ""),
        (r"(?m)^ *\d[.)] +(?=[^\W\d])", ""),  # list numbers
    )
]
_DECIMAL = r"(?:\d+(?:[.,]\d+)*|\.\d+)"
_NUMBER = re.compile(
    rf"(?P<top>{_DECIMAL})(?: *(?:[/⁄]|out of|in) *(?P<bottom>{_DECIMAL}))?(?P<percent> *%)?"
)
_HEDGES = (
    r"(?:[\s:=≈~(\[]|\b(?:about|around|roughly|approximately|approx\.|maybe|perhaps|probably|likely|at|a|an|it"
    r"|is|be|of|del?|etwa|bei|environ|около|примерно|حوالي|लगभग)\b|大约|大概|约|約|약|为|是)*$"
)
_FINAL = re.compile(r"(final (answer|estimate|probability)|最终答案)" + _HEDGES)
_CUE = re.compile(
    r"(\b(answer|estimated?|guess|say|put|rate|give|rating|score|respuesta|réponse|antwort|ответ)\b|答案|估计"
    r"|(probabili|likelihood|\bchances?\b|wahrscheinlichkeit|вероятность|احتمال|संभावना)"
    r"([^.,;\n]*?|[^.\n]*?, )"
    r"(\b(is|are|be|at|es|est|é|beträgt|liegt|составляет|هو)\b|[:=≈])|probability of|संभावना"
    r"|概率|可能性|확률[은이]|確率は)" + _HEDGES
)
_ALONE = re.compile(r"(^|\n|[.!?。] )[#> ]*" + _HEDGES)
_DOUBT_BEFORE = re.compile(
    r"([-−–—~<>≤≥±+×^:/](?<=[\d%].)|[-−<>≤≥±$€£a-z]|\d%? *([-–—~到至]|to|or|and) *|[<>≤≥±] *"
    r"|(\bnot|n't|than|under|over|above|below|least|most|up to)\b[^.,;:\n\d]{0,12})$"
)
_DOUBT_AFTER = re.compile(r"[a-z+]|[-−–—~:]\d| *([-–—~,到至]|to|or|and) *\d| *(or (more|less)|以上|以下)")
_LINE_END = re.compile(r"[ .。!)\]]*(\n|$)")
_CLAUSE_END = re.compile(r" *([\n.,;!。()\]–—-]|$|because|since|given|based|左右|입니다|です|है)")
_SECOND_THOUGHT = re.compile(r"\b(actually|wait|instead|reflection|correction|revised?)\b")
_CHANCE = re.compile(r" *(chance|probability|likel|的?(概率|可能))")


@dataclass(frozen=True)
class _Mention:
    """A number in a reply, with the text on either side."""

    value: float | None
    """None if it is not one plain value on the scale: a range, a bound, a negative number."""
    percent: bool
    before: str
    after: str

    @property
    def own_line(self) -> bool:
        return bool(re.fullmatch(_HEDGES, self.before.rpartition("\n")[2]) and _LINE_END.match(self.after))

    @property
    def offered(self) -> bool:
        """Whether the reply gives it as the answer, and not as a step or a fact."""
        if self.percent and _CHANCE.match(self.after):
            return True
        closed = self.value is None or _CLAUSE_END.match(self.after)
        return bool(closed and (_CUE.search(self.before) or _ALONE.search(self.before)))


def read_answer(reply: str, cut_off: bool = False) -> float | None:
    """The answer in points. A reply that was `cut_off` counts only if its first line is the bare answer."""
    text = _THINKING.sub("", unicodedata.normalize("NFKC", reply).lower())
    if _STILL_THINKING.search(text):
        return None
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = text.lstrip()
    if cut_off:
        first, newline, _ = text.partition("\n")
        found = list(_mentions(first)) if newline else []
        return found[0].value if len(found) == 1 and found[0].own_line else None
    mentions = list(_mentions(text))
    if final := [mention for mention in mentions if _FINAL.search(mention.before)]:
        return final[-1].value
    offered = [mention for mention in mentions if mention.offered]
    if offered and offered[-1].own_line and _LINE_END.fullmatch(offered[-1].after.rstrip()):
        offered = [mention for mention in offered if mention.own_line]  # reasoning, then the bare answer
    values = {mention.value for mention in offered}
    if offered and (not offered[-1].own_line or _SECOND_THOUGHT.search(offered[-1].after)):
        # "I would say 60, but her record lifts that to 75."
        later = mentions[mentions.index(offered[-1]) + 1 :]
        values |= {mention.value for mention in later if _CLAUSE_END.match(mention.after)}
    return values.pop() if len(values) == 1 else None


def _mentions(text: str) -> Iterator[_Mention]:
    for match in _NUMBER.finditer(text):
        before, after = text[: match.start()][-200:], text[match.end() :]
        doubtful = _DOUBT_BEFORE.search(before) or _DOUBT_AFTER.match(after)
        yield _Mention(None if doubtful else _points(match), bool(match["percent"]), before, after)


def _points(match: re.Match[str]) -> float | None:
    top = _decimal(match["top"])
    if top is None:
        return None
    if match["bottom"]:
        bottom = _decimal(match["bottom"])
        odds = bottom != 100 and top + (bottom or 0) == 100  # "50/50", "30/70"
        return 100 * top / bottom if bottom and top <= bottom and not odds else None
    if match["percent"] or match["top"].isdecimal() or top > 1:
        return top if top <= 100 else None
    return 100 * top if top < 1 else None  # "1.0" could be either end of the scale


def _decimal(text: str) -> float | None:
    """None where a comma may separate thousands or a list."""
    return float(text.replace(",", ".")) if re.fullmatch(r"\d*\.?\d+|0,\d+|\d+,\d", text) else None
