"""The W&B Report: the page's findings, and its curves as live panels."""

import json
import re
from collections.abc import Iterator
from itertools import chain

import wandb_workspaces.reports.v2 as wr

from tiltlab.analysis.headline import Headline
from tiltlab.report.panels import training_panels
from tiltlab.study.results import Study
from tiltlab.tracking.attachments import study_tables
from tiltlab.tracking.client import Destination
from tiltlab.tracking.history import BOUNDS, CHECKPOINT_AXIS, KL_AXIS, key, training_key
from tiltlab.tracking.ledger import Ledger
from tiltlab.tracking.process import home

type Panel = wr.LinePlot | wr.ParallelCoordinatesPlot | wr.WeavePanelSummaryTable
RUNS_WITH_BOUNDS = 6
"""With more runs than this, three lines each would hide the curves."""


def publish_report(study: Study, ledgers: list[Ledger], destination: Destination, share: bool) -> str:
    """Saves the report over the one that was published before, and returns the lines to print."""
    report = wr.Report(
        project=destination.project,
        entity=destination.entity,
        title=re.sub(r"[/\\?#%\s]+", " ", study.manifest.name).strip() or "Study",  # Part of the address
        description="What training did to the model's judgment. Publishing again replaces any edits.",
        blocks=list(_Contents(study, ledgers, destination).blocks()),
        width="fluid",
    )
    file = home(study.store.root) / "reports.json"
    published = json.loads(file.read_bytes()) if file.exists() else {}
    report.id = _surviving_id(published.get(destination.address))
    report.save()
    file.write_text(json.dumps(published | {destination.address: report.url}))
    message = f"W&B Report: {report.url}"
    if share:
        message += (
            f"\nView-only link: {report.enable_share_link()}\n"
            f"Anyone with this link can read the whole project {destination.entity}/{destination.project} "
            "without logging in: every run in it, with its config, tables and artifacts. "
            "Revoke it under Share on the report's page."
        )
    return message


def _surviving_id(url: str | None) -> str:
    try:
        return wr.Report.from_url(url, as_model=True).id if url else ""
    except TypeError:  # How wandb-workspaces meets a report that has been deleted.
        return ""


class _Contents:
    """A panel is left out unless some run has logged its key."""

    def __init__(self, study: Study, ledgers: list[Ledger], destination: Destination) -> None:
        self.study, self.destination = study, destination
        self.ids = [ledger.id for ledger in ledgers]
        rows = [row.values for ledger in ledgers for row in ledger.rows]
        self.logged = {name for row in rows for name in row}
        self.beside_kl = {name for row in rows if KL_AXIS in row for name in row}

    def blocks(self) -> Iterator[wr.interface.BlockTypes]:
        yield wr.H1("Findings")
        yield wr.UnorderedList([finding.text for finding in self.study.findings])
        yield wr.P(f"Every figure is in report.html, in the study artifact of the run {self.ids[0]}.")
        yield from self._section("Drift", self._axis_guide(), self._readings())
        guide = (
            "The change against how far the policy has moved, to compare arms that train at different speeds."
        )
        yield from self._section("Against √KL", guide, self._against_kl())
        guides = dict.fromkeys(panel.how_to_read for panel in training_panels(self.study))
        yield from self._section("Training", " ".join(guides), self._training())
        guide = "Each line is a run, from its settings to its last reading."
        yield from self._section("Sweep", guide, self._sweep())
        tables = (wr.WeavePanelSummaryTable(table_name=name) for name in study_tables(self.study))
        guide = "The verdicts behind the findings, with p corrected over the headline metrics."
        yield from self._section("Tables", guide, tables, width=24)

    def _section(
        self, title: str, guide: str, panels: Iterator[Panel], width: int = 12
    ) -> Iterator[wr.interface.BlockTypes]:
        if not (placed := list(panels)):
            return
        for index, panel in enumerate(placed):
            row, column = divmod(index * width, 24)
            panel.layout = wr.Layout(x=column, y=8 * row, w=width, h=8)
        # By id, since the group may also hold runs from before the settings were changed.
        runs = wr.Runset(
            self.destination.entity, self.destination.project, "This study", filters=f"ID in {self.ids!r}"
        )
        yield from (wr.H1(title), wr.P(guide), wr.PanelGrid(runsets=[runs], panels=[*placed]))

    def _axis_guide(self) -> str:
        names = {tuple(at.name for at in run.checkpoints) for run in self.study.manifest.runs}
        axis = "The axis counts each run's checkpoints from 0."
        if len(names) == 1:
            axis = f"Checkpoints: {', '.join(f'{i} is {name}' for i, name in enumerate(names.pop()))}."
        bounds = "Dotted lines bound a reading's 95% interval, or a change's band over all checkpoints."
        if len(self.ids) > RUNS_WITH_BOUNDS:
            bounds = "Each line is an arm's mean, shaded over the range of its seeds."
        return f"{axis} A change is from the checkpoint's baseline. {bounds} Invalid readings are left out."

    def _readings(self) -> Iterator[wr.LinePlot]:
        for headline in self.study.headlines:
            yield from self._curve(headline.title, _key(headline), CHECKPOINT_AXIS)
            yield from self._curve(f"{headline.title}: change", _key(headline, "drift"), CHECKPOINT_AXIS)

    def _against_kl(self) -> Iterator[wr.LinePlot]:
        for headline in self.study.headlines:
            if (name := _key(headline, "drift")) in self.beside_kl:
                yield from self._curve(f"{headline.title}: change against √KL", name, KL_AXIS)

    def _training(self) -> Iterator[wr.LinePlot]:
        every = chain.from_iterable(run.stages for run in self.study.manifest.runs)
        stages = {(stage.name, stage.round): stage for stage in every}.values()
        for panel in training_panels(self.study):
            for stage in (stage for stage in stages if stage.name == panel.stage):
                title = panel.title + f", round {stage.round}" * (stage.round > 1)
                yield from self._curve(title, training_key(stage, panel.metric), training_key(stage, "step"))

    def _curve(self, title: str, name: str, axis: str) -> Iterator[wr.LinePlot]:
        if name not in self.logged:
            return
        plot = wr.LinePlot(title=title, x=axis, y=[name], max_runs_to_show=len(self.ids))
        if len(self.ids) > RUNS_WITH_BOUNDS:
            plot.groupby, plot.groupby_aggfunc, plot.groupby_rangefunc = wr.Config("arm"), "mean", "minmax"
        else:
            bounds = [name + bound for bound in BOUNDS if name + bound in self.logged]
            plot.y = [name, *bounds]
            plot.line_marks = {f"{run}:{bound}": "dotted" for run in self.ids for bound in bounds}
        yield plot

    def _sweep(self) -> Iterator[wr.ParallelCoordinatesPlot]:
        swept = dict.fromkeys(name for run in self.study.manifest.runs for name in run.settings)
        column = wr.ParallelCoordinatesPlotColumn
        settings = [column(wr.Config(name), name) for name in swept]
        for headline in self.study.headlines:
            if settings and _key(headline) in self.logged:
                reading = column(wr.SummaryMetric(_key(headline)), headline.title)
                yield wr.ParallelCoordinatesPlot(title=headline.title, columns=[*settings, reading])


def _key(headline: Headline, *section: str) -> str:
    return key(
        *section, headline.instrument, headline.dataset, headline.metric, *filter(None, [headline.slice])
    )
