"""`report.html`: one file, with no script and nothing to fetch."""

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from tiltlab.figures.blocks import Chart, Section, Table
from tiltlab.figures.details import Details
from tiltlab.figures.layout import Layout
from tiltlab.instruments import instruments_of
from tiltlab.report import answers, drift, search, sweep, training
from tiltlab.study.results import Study
from tiltlab.wording import counted, listed


def page(study: Study, training_text: bool = True) -> str:
    """`training_text` is whether to show the prompts that the rater ranked answers to."""
    templates = Environment(
        loader=PackageLoader("tiltlab.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["svg"] = lambda chart: Markup(chart.image("svg").decode())
    templates.tests["chart"] = lambda block: isinstance(block, Chart)
    layout = Layout(study)
    return templates.get_template("page.html").render(
        name=study.manifest.name,
        facts=_facts(layout),
        findings=study.findings,
        sections=sections(study, layout, training_text),
        config=yaml.safe_dump(study.manifest.config, allow_unicode=True, sort_keys=False),
    )


def sections(study: Study, layout: Layout, training_text: bool = True) -> list[Section]:
    kinds = instruments_of(study.manifest)
    details = {name: Details(layout, name, study.store.tables) for name in study.readings.instrument.unique()}
    found = [
        search.section(layout, study.frontier),
        drift.section(layout),
        sweep.section(layout),
        *(kinds[name].section(one) for name, one in details.items()),
        training.section(layout),
        answers.section(layout, study.store) if training_text else None,
        _provenance(study),
    ]
    return [section for section in found if section]


def _facts(layout: Layout) -> list[str]:
    study = layout.results
    if not layout.has_arms:
        return [listed((at.name for at in layout.checkpoints), most=4)]
    return [
        *filter(
            None, [study.manifest.config.get("model") if layout.trained_here else layout.checkpoints[0].name]
        ),
        counted(len(layout.arms), "arm"),
        counted(study.measurements.seed.nunique(), "seed"),
        counted(len({tuple(at.measurements.values()) for at in layout.checkpoints}), "checkpoint"),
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
