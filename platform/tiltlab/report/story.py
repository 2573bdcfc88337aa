"""What a report says, and in which order. The page and the W&B Report each render this."""

from dataclasses import dataclass

from tiltlab.figures.blocks import Block, Section, Terms
from tiltlab.figures.details import Details
from tiltlab.figures.layout import Layout
from tiltlab.findings.choice import without_budget
from tiltlab.findings.conclusion import main_result
from tiltlab.instruments import instruments_of
from tiltlab.report import answers, causes, drift, provenance, search, sweep, training
from tiltlab.report.glossary import Glossary, meanings
from tiltlab.report.verdicts import Verdicts
from tiltlab.study.results import Study

IN_THE_FIGURE = 2
"""The metrics of the main figure."""
TROUBLES = ("failed", "unfinished", "collapse")
CAUTIONS = ("warning", "caveat")


@dataclass(frozen=True)
class Story:
    name: str
    subject: str
    """What was trained, on what, and when."""
    conclusion: list[str]
    terms: Terms
    """Those of the subject and the conclusion."""
    main: list[Section]
    detail: list[Section]
    """These are folded."""

    @property
    def sections(self) -> list[Section]:
        return [*self.main, *self.detail]


def story(study: Study, training_text: bool = True) -> Story:
    """`training_text` is whether to show the prompts that the rater ranked answers to."""
    layout = Layout(study)
    advice = list(filter(None, cause_and_advice(study, layout, training_text)))
    detail = list(filter(None, _detail(study, layout, training_text)))
    known, subject = meanings([*advice, *detail]), provenance.subject(layout)
    main = [*filter(None, [_results(study, layout, known)]), *advice]
    glossary = Glossary(known)
    terms = glossary.terms_in(" ".join([subject, *study.conclusion]))
    main, detail = (list(map(glossary.explained, sections)) for sections in (main, detail))
    return Story(study.manifest.name, subject, study.conclusion, terms, main, detail)


def cause_and_advice(study: Study, layout: Layout, training_text: bool) -> list[Section | None]:
    """The unfolded sections that follow the results. One that has nothing to say is None."""
    return [
        _findings(study, "What went wrong", TROUBLES),
        causes.why(study, training_text),
        _findings(study, "What the hold did", ("hold",)),
        causes.forecast(study, layout) if study.manifest.config.get("until") else None,
        _findings(study, "Cautions", CAUTIONS),
        _choice(study),
        search.section(layout, study.frontier),
    ]


def _detail(study: Study, layout: Layout, training_text: bool) -> list[Section | None]:
    kinds, told = instruments_of(study.manifest), (*TROUBLES, *CAUTIONS, "choice", "cause", "hold")
    return [
        _findings(
            study, "Findings in full", tuple(one.kind for one in study.findings if one.kind not in told)
        ),
        sweep.section(layout),
        drift.section(layout),
        None if study.manifest.config.get("until") else causes.forecast(study, layout),
        *(
            kinds[name].section(Details(layout, name, study.store.tables, study.derived))
            for name in study.readings.instrument.unique()
        ),
        training.section(layout),
        answers.section(layout, study.store) if training_text else None,
        provenance.section(study.manifest),
    ]


def _results(study: Study, layout: Layout, known: dict[str, str]) -> Section | None:
    """The verdicts and the figure behind the conclusion."""
    if not study.headlines:
        return None
    changes = [pair for own in main_result(study).values() for pair in own.items()]
    lead = changes[0][1] if changes else None
    moved = [at for at in study.headlines if at in dict(changes)]
    kin = [at for at in layout.featured_headlines if at.instrument == layout.leading.instrument]
    first = (moved or kin or study.headlines)[:IN_THE_FIGURE]
    blocks: list[Block] = [*Verdicts(layout, known).opening(lead, first)]
    if study.baseline:
        earlier = bool(lead and lead.kind == "drift" and lead.against != study.baseline)
        blocks.append(drift.main_figure(layout, first, as_readings=earlier))
    return Section("Results", "", blocks)


def _findings(study: Study, title: str, kinds: tuple[str, ...]) -> Section | None:
    found = [one for one in study.findings if one.kind in kinds]
    return Section(title, "", found) if found else None


def _choice(study: Study) -> Section | None:
    found = [one for one in (*study.findings, *without_budget(study)) if one.kind == "choice"]
    return Section("Which checkpoint to use", "", found) if found else None
