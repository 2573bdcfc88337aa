"""What was trained, on what, when, and with which versions."""

from os.path import commonprefix
from pathlib import Path

from tiltlab.analysis.effects import swept
from tiltlab.figures.blocks import Section, Table
from tiltlab.figures.layout import Layout
from tiltlab.store.manifest import Manifest
from tiltlab.wording import counted, listed, stage_title


def subject(layout: Layout) -> str:
    manifest = layout.results.manifest
    names, seeds = [at.name for at in layout.checkpoints], {run.seed for run in manifest.runs}
    if layout.trained_here:
        models = [
            run.settings.get("model", manifest.config.get("model")) or "A model" for run in manifest.runs
        ]
        by_round = {at.stage: bool(at.step) for at in layout.checkpoints if at.stage != "base"}
        stages = [
            " or ".join(stage_title(stage) for stage, aligns in by_round.items() if aligns == later)
            for later in (False, True)
        ]
        files = (use.source.split(", ") for use in manifest.data if use.use not in manifest.headlines)
        sources = listed(
            (Path(one).name if Path(one).is_absolute() else one for own in files for one in own), most=3
        )
        trained = f", trained by {' and then '.join(filter(None, stages))}" * bool(by_round)
        said = [f"{listed(models, most=3)}{trained}{f' on {sources}' * bool(sources)}."]
    else:
        said = [f"Measurements of {listed(names, most=4)}."]
    if len(layout.arms) > 1:
        keys = list(swept(manifest))
        parent = ".".join(commonprefix([key.split(".") for key in keys]))
        ways = [parent] if "." in parent else keys
        ways += ["the rows that they train on"] * any(asked.without for asked in manifest.asked)
        differ = f", which differ in {listed(ways, most=3)}" * bool(ways)
        said.append(f"{counted(len(layout.arms), 'arm')} with {counted(len(seeds), 'seed')} each{differ}.")
    elif len(seeds) > 1:
        said.append(f"{counted(len(seeds), 'seed')}.")
    if day := manifest.started:
        said.append(f"Started on {day.day} {day:%B %Y}.")
    return " ".join(said)


def section(manifest: Manifest) -> Section:
    data = [
        (
            use.use,
            use.source,
            f"{use.rows:,}",
            "; ".join(f"{rows:,} {why}" for why, rows in use.dropped.items()),
            use.fingerprint[:16],
        )
        for use in manifest.data
    ]
    arms = {
        run.arm: ", ".join(f"{key}={value}" for key, value in run.settings.items()) for run in manifest.runs
    }
    tables = [
        Table("Arms", "", ["Arm", "Settings"], [row for row in arms.items() if row[1] not in ("", row[0])]),
        Table("Data", "", ["Used for", "Source", "Rows", "Left out", "Fingerprint"], data),
        Table("Versions", "", ["Package", "Version"], list(manifest.versions.items()), folded=True),
    ]
    return Section("Provenance", "", [table for table in tables if table.rows])
