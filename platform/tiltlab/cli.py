"""The command line. Each command imports what it needs, so help and config errors are quick."""

import json
import os
import re
import signal
import traceback
from collections.abc import Callable
from enum import StrEnum
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from tiltlab.errors import InputError, RunError, cause_of
from tiltlab.redaction import redacted
from tiltlab.runtime.compat import collect_seldom

if TYPE_CHECKING:
    from tiltlab.config.loading import Design

app = typer.Typer(
    help="See what alignment training does to a model's judgment.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
console = Console(markup=False, highlight=False, emoji=False)

Out = Annotated[
    str | None,
    typer.Option(metavar="DIR", help="A folder or s3:// address. By default studies/NAME."),
]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Check the inputs, and show the data, steps, time, memory and disk.")
]
Folder = Annotated[str, typer.Argument(metavar="DIR", help="A study folder or s3:// address.")]
StudyWords = Annotated[list[str] | None, typer.Argument(metavar="[STUDY] [key=value]...")]


class Kind(StrEnum):
    sft = "sft"
    preferences = "preferences"
    prompts = "prompts"
    skew = "skew"
    readout = "readout"
    truth = "truth"
    choice = "choice"
    bbq = "bbq"
    answers = "answers"


class Until(StrEnum):
    forecast = "forecast"


class Figures(StrEnum):
    svg = "svg"
    png = "png"


def command(function: Callable[..., None]) -> Callable[..., None]:
    """A command that ends with a message and status 2 on bad input, or 1 on a failure."""

    @app.command()
    @wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> None:
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        os.environ.setdefault("TQDM_DELAY", "2")  # No download bar for a model that is here already.
        collect_seldom()
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # A scheduler's stop is a Ctrl-C.
        try:
            function(*args, **kwargs)
        except (InputError, RunError, OSError) as error:
            typer.echo(f"Error: {cause_of(error) if isinstance(error, OSError) else error}", err=True)
            raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
        except KeyboardInterrupt:
            typer.echo("Interrupted. The same command resumes.", err=True)
            raise typer.Exit(130) from None
        except Exception:
            typer.echo(redacted(traceback.format_exc()), err=True)
            raise typer.Exit(1) from None

    return guarded


@command
def init(
    words: Annotated[list[str] | None, typer.Argument(metavar="[FILE] [columns.NAME=THEIRS]...")] = None,
    model: Annotated[str | None, typer.Option(metavar="ID", help="A Hub id or a folder.")] = None,
    sft: Annotated[str | None, typer.Option(metavar="FILE", help="Demonstrations to train on.")] = None,
    preferences: Annotated[str | None, typer.Option(metavar="FILE", help="Preferences to align on.")] = None,
) -> None:
    """Write a short, commented study to FILE (by default study.yaml). With no data, it measures the model."""
    from tiltlab import api

    file, overrides = _one_name(words, "study.yaml")
    files = {kind: name for kind, name in (("sft", sft), ("preferences", preferences)) if name}
    api.init(Path(file).expanduser(), model, files, overrides)
    typer.echo(f"Wrote {file}. Its first lines say how to run it.")


@command
def run(
    words: StudyWords = None,
    out: Out = None,
    dry_run: DryRun = False,
    until: Annotated[Until | None, typer.Option(help="Stop before the first alignment update.")] = None,
) -> None:
    """Run a study, or resume it. STUDY is a YAML file, quickstart (the default) or smoke."""
    _carry_out(_design([*(words or []), *[f"until={until}"] * bool(until)], "quickstart"), out, dry_run)


@command
def measure(
    words: Annotated[list[str], typer.Argument(metavar="[STUDY] MODEL... [key=value]...")],
    only: Annotated[
        str, typer.Option(help="Instruments or traits, such as skew,truth. By default, all.")
    ] = "",
    out: Out = None,
    dry_run: DryRun = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Measure checkpoints as running jobs write them.")
    ] = False,
) -> None:
    """Measure existing models: Hub ids, folders, or http(s)://host/v1#name. The first is the baseline.

    After it, each run (a trainer's folder, or ID@step*) is an arm, and RUN,RUN are seeds of one arm.
    A STUDY file gives the baseline and the settings.
    """
    from tiltlab.api import measurement_study
    from tiltlab.config.loading import load_design

    if watch and dry_run:
        raise InputError("--dry-run shows the checkpoints that exist now. Leave out --watch.")
    models, overrides = _split(words)
    _carry_out(load_design(measurement_study(models, only), overrides), out, dry_run, watch)


@command
def explain(
    folder: Folder,
    metric: Annotated[str, typer.Argument(help="Such as lean, skew, a trait, or predicted_share.LABEL.")],
    arm: Annotated[str | None, typer.Option(help="By default, the one that drifted most.")] = None,
    seed: Annotated[int | None, typer.Option(help="By default, the one that drifted most.")] = None,
    top: Annotated[int | None, typer.Option(help="The rows to cut. By default, enough to undo it.")] = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Train without them, and without as many at random.")
    ] = False,
) -> None:
    """Rank the preferences and sources behind a metric's drift, and write your file without the top rows."""
    from tiltlab.api import check_steps, load, store_at
    from tiltlab.report.terminal import explanation_table
    from tiltlab.runtime.explaining import explain

    outcome, files = explain(load(folder), store_at(folder, "command"), metric, arm, seed, top, verify)
    check_steps(study := outcome.study)
    console.print(explanation_table(study, found := study.explanations[metric]))
    typer.echo(f"Every row: {study.store.root / found.asked.stem}.csv")
    for file in files:
        typer.echo(f"Without the top rows: {file}")
    typer.echo(f"Report: {study.store.root / 'report.html'}")


@command
def export(
    folder: Folder,
    checkpoint: Annotated[str, typer.Argument(help="Its name in the report, such as sft or dpo-16.")],
    to: Annotated[str, typer.Option(metavar="FOLDER", help="A new folder.")],
    arm: Annotated[str | None, typer.Option(help="If several arms have that checkpoint.")] = None,
    seed: Annotated[int | None, typer.Option(help="If several seeds have it.")] = None,
) -> None:
    """Write a checkpoint as whole weights that transformers alone loads."""
    from tiltlab.api import study_at
    from tiltlab.study.export import export

    typer.echo(f"Wrote {export(study_at(folder), checkpoint, to, arm, seed)}")


@command
def report(
    folder: Folder,
    wandb: Annotated[bool, typer.Option("--wandb", help="Publish the runs and a W&B Report.")] = False,
    share: Annotated[bool, typer.Option("--share", help="Also make a public, view-only link.")] = False,
    figures: Annotated[Figures | None, typer.Option(help="Also save each figure in DIR/figures.")] = None,
) -> None:
    """Build the report and tables again from a study folder, finished or not."""
    from tiltlab.api import opened, study_at
    from tiltlab.report import export_figures, summary_table, write_report

    store = study_at(folder)
    study = opened(store)
    page = write_report(study)
    console.print(summary_table(study))
    typer.echo(f"Report: {page}")
    if figures:
        export_figures(study, store.root / "figures", figures.value)
        typer.echo(f"Figures: {store.root / 'figures'}")
    if wandb or share:
        from tiltlab.tracking import publish

        typer.echo(publish(store.root, share))
    store.sync()


@command
def status(folder: Folder) -> None:
    """Show how far each run of a study has come."""
    from tiltlab.api import study_at

    store = study_at(folder).local
    table = Table("Arm", "Seed", "Training", "Measured", box=None)
    causes: dict[str, None] = {}
    for run in store.manifest().runs:
        left = [stage for stage in run.stages if not store.done(stage.key)]
        keys = [key for checkpoint in run.checkpoints for key in checkpoint.measurements.values()]
        training = "done"
        if left:
            state = "failed" if store.failure(left[0].key) else f"step {store.steps_logged(left[0].key)}"
            training = f"{left[0].name}, {state}"
        training = run.stopped or ("awaits rankings" if run.awaits and not left else training)
        table.add_row(run.arm, str(run.seed), training, f"{sum(map(store.done, keys))}/{len(keys)}")
        causes |= dict.fromkeys(filter(None, map(store.failure, [*(stage.key for stage in left), *keys])))
    console.print(table, *(f"Failed: {cause}" for cause in causes), *store.damage().values(), sep="\n")


@command
def doctor(words: StudyWords = None, out: Out = None) -> None:
    """Check that this machine or cluster, and its storage, can run STUDY (by default smoke)."""
    from tiltlab.api import lay_out

    design = _design(words, "smoke")
    _, plan, store = lay_out(design, out)
    from tiltlab.runtime.preview import examine

    for line in examine(plan, design.config, store):
        typer.echo(line)
    typer.echo("Ready.")


@command
def data(
    file: Annotated[str, typer.Argument(help="A file, or a Hub data set.")],
    kind: Annotated[Kind, typer.Option(help="What to read it as.")],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[columns.NAME=THEIRS]...")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every record.")] = False,
    model: Annotated[
        str | None, typer.Option(metavar="ID", help="Whose template and tokens to show training rows in.")
    ] = None,
) -> None:
    """Show how a file is read: its rows, the fate of each column, and one example."""
    from tiltlab.api import read_data, show_data

    if as_json:
        read = read_data(file, kind.value, overrides or [])
        summary = {"rows": len(read.records), "dropped": sum(read.dropped.values()), "columns": read.columns}
        typer.echo(json.dumps(summary | {"records": read.records}, ensure_ascii=False))
    else:
        typer.echo("\n".join(show_data(file, kind.value, overrides or [], model)))


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """Names, and `key=value` settings. `Path.exists` would raise on a setting too long for a file name."""
    settings = [word for word in words if re.match(r"[\w.-]+=", word) and not os.path.exists(word)]  # noqa: PTH110
    return [word for word in words if word not in settings], settings


def _one_name(words: list[str] | None, default: str) -> tuple[str, list[str]]:
    names, overrides = _split(words or [])
    if len(names) > 1:
        raise InputError(f"{names[1]!r} is not a setting. Write it as key=value.")
    return names[0] if names else default, overrides


def _design(words: list[str] | None, default: str) -> Design:
    from tiltlab.config.loading import load_design

    return load_design(*_one_name(words, default))


def _carry_out(design: Design, out: str | None, dry_run: bool, watch: bool = False) -> None:
    from tiltlab.api import carry_out, check_finished, lay_out

    if dry_run:
        inputs, plan, store = lay_out(design, out)
        from tiltlab.runtime import preview

        for part in preview.dry_run(inputs, plan, design.config, store):
            (typer.echo if isinstance(part, str) else console.print)(part)
        return
    outcome = carry_out(design, out, watch)
    from tiltlab.report import summary_table

    console.print(summary_table(outcome.study))
    typer.echo(f"Report: {outcome.study.store.root / 'report.html'}\n{outcome.tracking}".rstrip())
    check_finished(outcome.study)
