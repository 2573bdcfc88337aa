"""The W&B Report: the page's story, with its curves as live panels."""

import json
import re
from collections.abc import Iterator
from itertools import chain

import wandb_workspaces.reports.v2 as wr

from tiltlab.analysis.headline import Headline
from tiltlab.figures.blocks import Block, Cell, Chart, Section, Table, Terms
from tiltlab.report.panels import training_panels
from tiltlab.report.story import story
from tiltlab.study.results import Study
from tiltlab.tracking.attachments import study_tables
from tiltlab.tracking.client import Destination
from tiltlab.tracking.history import BOUNDS, CHECKPOINT_AXIS, KL_AXIS, key, training_key
from tiltlab.tracking.ledger import Ledger
from tiltlab.tracking.process import home
from tiltlab.wording import Finding

type Panel = wr.LinePlot | wr.ParallelCoordinatesPlot | wr.WeavePanelSummaryTable
RUNS_WITH_BOUNDS = 6
"""With more runs than this, three lines each would hide the curves."""
MOST_ROWS = 50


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
        told = story(self.study, training_text=False)
        yield from map(wr.P, [told.subject, *told.conclusion])
        yield from self._block(told.terms)
        for section in told.main:
            yield from (wr.H1(section.title), *self._body(section))
        for section in told.detail:
            yield wr.H1(section.title, collapsed_blocks=list(self._body(section)))
        tables = (wr.WeavePanelSummaryTable(table_name=name) for name in study_tables(self.study))
        where = wr.P(f"report.html and the CSV files are in the study artifact of the run {self.ids[0]}.")
        yield wr.H1("Data", collapsed_blocks=[where, *self._grid(tables, width=24)])

    def _body(self, section: Section) -> Iterator[wr.interface.BlockTypes]:
        if section.introduction:
            yield wr.P(section.introduction)
        for block in section.blocks:
            yield from self._block(block)

    def _block(self, block: Block) -> Iterator[wr.interface.BlockTypes]:
        match block:
            case Finding():
                yield wr.P(block.text)
                if block.command:
                    yield wr.CodeBlock(block.command, language=None)
            case Terms() if block.meanings:
                yield wr.UnorderedList([f"{term}: {meaning}" for term, meaning in block.meanings.items()])
            case Table():
                yield wr.H2(block.title)
                yield wr.MarkdownBlock(_markdown(block))
            case Chart():
                guide, panels = self._live(block)
                grid = list(self._grid(panels))
                yield wr.H2(block.title)
                yield from grid
                yield wr.P(guide if grid else "This figure is in report.html.")

    def _live(self, chart: Chart) -> tuple[str, Iterator[Panel]]:
        """How to read the panels that stand for a figure, and the panels."""
        match chart.name.split("-"):
            case ["main" | "headlines", "reading" | "change" | "kl" as view]:
                guide = chart.how_to_read if view == "kl" else self._axis_guide()
                return guide, self._headlines(
                    [at for at in self.study.headlines if len(at.of(chart.data))], view
                )
            case ["training"]:
                return chart.how_to_read, self._training()
            case ["sweep"]:
                return "Each line is a run, from its settings to its last reading.", self._sweep()
        return "", iter(())

    def _grid(self, panels: Iterator[Panel], width: int = 12) -> Iterator[wr.PanelGrid]:
        if not (placed := list(panels)):
            return
        for index, panel in enumerate(placed):
            row, column = divmod(index * width, 24)
            panel.layout = wr.Layout(x=column, y=8 * row, w=width, h=8)
        # By id, since the group may also hold runs from before the settings were changed.
        runs = wr.Runset(
            self.destination.entity, self.destination.project, "This study", filters=f"ID in {self.ids!r}"
        )
        yield wr.PanelGrid(runsets=[runs], panels=[*placed])

    def _axis_guide(self) -> str:
        names = {tuple(at.name for at in run.checkpoints) for run in self.study.manifest.runs}
        axis = "The axis counts each run's checkpoints from 0."
        if len(names) == 1:
            axis = f"Checkpoints: {', '.join(f'{i} is {name}' for i, name in enumerate(names.pop()))}."
        bounds = "Dotted lines bound a reading's 95% interval, or a change's band over all checkpoints."
        if len(self.ids) > RUNS_WITH_BOUNDS:
            bounds = "Each line is an arm's mean, shaded over the range of its seeds."
        return f"{axis} A change is from the checkpoint's baseline. {bounds} Invalid readings are left out."

    def _headlines(self, headlines: list[Headline], view: str) -> Iterator[wr.LinePlot]:
        for headline in headlines:
            if view == "reading":
                yield from self._curve(headline.title, _key(headline), CHECKPOINT_AXIS)
            elif view == "change":
                yield from self._curve(f"{headline.title}: change", _key(headline, "drift"), CHECKPOINT_AXIS)
            elif (name := _key(headline, "drift")) in self.beside_kl:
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


def _markdown(table: Table) -> str:
    notes = table.notes

    def plain(text: str) -> str:
        """Markdown lets a backslash defuse any ASCII punctuation."""
        return re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", " ".join(text.split()))

    def text(cell: str | Cell) -> str:
        if isinstance(cell, str):
            return cell
        mark = f" [{notes.index(cell.note) + 1}]" if cell.note else ""
        return cell.text + f" ({cell.small})" * bool(cell.small) + mark

    header, *rows = (
        " | ".join(plain(text(cell)) for cell in row) for row in (table.header, *table.rows[:MOST_ROWS])
    )
    lines = "\n".join(f"| {line} |" for line in (header, " | ".join(["---"] * len(table.header)), *rows))
    cut = f"These are the first {MOST_ROWS} of {len(table.rows):,} rows." * (len(table.rows) > MOST_ROWS)
    below = [cut, table.how_to_read, *(f"[{at}] {note}" for at, note in enumerate(notes, 1))]
    return "\n\n".join([lines, *map(plain, filter(None, below))])


def _key(headline: Headline, *section: str) -> str:
    return key(
        *section, headline.instrument, headline.dataset, headline.metric, *filter(None, [headline.slice])
    )
