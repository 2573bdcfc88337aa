"""`report.html`: one file, with no script and nothing to fetch."""

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from tiltlab.report import answers, behaviour, drift, readout, search, skew, sweep, training, truth
from tiltlab.report.blocks import Chart, Section, Table
from tiltlab.report.cast import Cast
from tiltlab.report.details import Details
from tiltlab.study.results import Study
from tiltlab.study.wording import counted, listed

INSTRUMENT_SECTIONS = {"skew": skew, "readout": readout, "truth": truth, "behaviour": behaviour}


def page(study: Study) -> str:
    templates = Environment(
        loader=PackageLoader("tiltlab.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["svg"] = lambda chart: Markup(chart.image("svg").decode())
    templates.tests["chart"] = lambda block: isinstance(block, Chart)
    cast = Cast(study)
    return templates.get_template("page.html").render(
        name=study.manifest.name,
        facts=_facts(cast),
        findings=study.findings,
        sections=sections(cast),
        config=yaml.safe_dump(study.manifest.config, allow_unicode=True, sort_keys=False),
    )


def sections(cast: Cast) -> list[Section]:
    measured = cast.study.readings.instrument.unique()
    found = [
        search.section(cast),
        drift.section(cast),
        sweep.section(cast),
        *(_instrument(cast, name) for name in measured),
        training.section(cast),
        answers.section(cast),
        _provenance(cast.study),
    ]
    return [section for section in found if section]


def _instrument(cast: Cast, name: str) -> Section:
    details = Details(cast, name)
    if name not in INSTRUMENT_SECTIONS:
        return Section(name, "", [details.every_reading()])
    module = INSTRUMENT_SECTIONS[name]
    return Section(module.TITLE, module.INTRODUCTION, [*module.blocks(details), details.every_reading()])


def _facts(cast: Cast) -> list[str]:
    study = cast.study
    if not cast.trained_here:
        return [listed((at.name for at in cast.checkpoints), most=4)]
    return [
        *filter(None, [study.manifest.config.get("model")]),
        counted(len(cast.arms), "arm"),
        counted(study.measurements.seed.nunique(), "seed"),
        counted(len({tuple(at.measurements.values()) for at in cast.checkpoints}), "checkpoint"),
    ]


def _provenance(study: Study) -> Section:
    data = [
        (
            use.use,
            use.source,
            f"{use.rows:,}",
            "; ".join(f"{rows:,} {why}" for why, rows in use.dropped.items()),
            use.fingerprint[:16],
        )
        for use in study.manifest.data
    ]
    return Section(
        "Provenance",
        "",
        [
            Table("Data", "", ["Used for", "Source", "Rows", "Left out", "Fingerprint"], data),
            Table("Versions", "", ["Package", "Version"], list(study.manifest.versions.items()), folded=True),
        ],
    )
